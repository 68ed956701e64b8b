"""The contract that maps a format's own keys and tensor names, such as GGUF's, to transformers'."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from ..discovery import Registry
from ..errors import ADD_MODEL, QuickthawError
from .checkpoint import Tensor


class Dialect(ABC):
    """Turns one architecture's file into what transformers would have saved.

    An error such as KeyError is reported with the file's name, and a plugin's with its line too.
    """

    revision: int = 1
    """Part of an artifact's key: raise it whenever the same file starts to give another model."""
    tokenizer_defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults for the format's tokenizer keys, which files may leave out."""
    takes_projector = False
    """Whether the keys and tensors of an mmproj file beside the model are added to its own."""

    @staticmethod
    def named(name: str) -> "Dialect":
        """Returns the dialect registered as FORMAT:ARCHITECTURE, such as `gguf:llama`."""
        dialects: Registry[Dialect] = Registry("dialect", of_instances=True)
        if name not in dialects:
            remedy = f"use the original model, or {ADD_MODEL}"
            raise QuickthawError(f"the architecture {name!r} is not supported; {remedy}")
        return dialects[name]

    @abstractmethod
    def config(self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Returns the content of config.json. Keys in `settings` have no architecture prefix."""

    @abstractmethod
    def tensors(self, config: Mapping[str, Any], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Renames and converts the tensors. An unknown one must keep its name, to be reported."""
