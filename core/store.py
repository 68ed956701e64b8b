"""The contract with object stores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from . import defaults, machine, registry
from .errors import QuickthawError


class Store(ABC):
    """Objects under slash-separated keys. Called from many threads.

    Only a definite absence raises `NotFound`, since that starts a build; any other failure is a
    `QuickthawError` that names the cause.
    """

    def __init__(self, url: str) -> None:
        self.url = url

    @abstractmethod
    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        """A range of an object's bytes. Short only where the object ends, not the connection."""

    @abstractmethod
    def write(self, key: str, content: bytes | Path) -> None:
        """Store bytes or a file's content. Readers see the whole object or none of it."""

    @abstractmethod
    def keys(self, prefix: str) -> Iterator[str]:
        """Every key below the folder `prefix`."""


def open_store(url: str | None) -> Store:
    url = (url or "").strip() or str(machine.cache_folder() / "store")
    scheme, colon, rest = url.partition(":")
    if rest.startswith("//"):
        return registry.stores[scheme.lower()](url)
    if colon and scheme in registry.stores.names():
        raise QuickthawError(f"the store {url} is no URL; start it with {scheme}://")
    return registry.stores[defaults.STORE](url)
