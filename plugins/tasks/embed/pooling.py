"""Pools an embedding model's hidden states into one vector.

A format describes the pooling in the document pooling.json; see docs/embeddings.md.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quickthaw import InvalidRequest, QuickthawError, json_document

Floats = NDArray[np.float32]

VERSIONS = (1, 2)
FILE_NAME = "pooling.json"

# Each takes the rows to pool, and the number of the prompt's rows that were left out before them.
_MODES: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(axis=0),
    "mean": lambda rows, _: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, at: np.average(rows, 0, at + 1 + np.arange(len(rows), dtype="f4")),
}
# A model may have its prompt for these two kinds of text under any of these names, or have none.
_USUAL_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Pooling(NamedTuple):
    """Holds the pooling settings. The defaults are sentence-transformers' for a bare encoder."""

    modes: Sequence[str] = ("mean",)  # their results are concatenated
    normalizes: bool = False
    max_tokens: int | None = None
    lowercases: bool = False
    prefix: str = ""  # is put before a text for which no prompt is named
    prompts: Mapping[str, str] = {}
    skips_prompt: bool = False  # whether the pooling leaves out the prompt's tokens
    dense: Sequence[Mapping[str, Any]] = ()  # modules, which the architecture checks and applies
    dimensions: int | None = None  # for a request that states none

    @classmethod
    def of(cls, documents: Mapping[str, str]) -> Self:
        fields = json_document(documents, FILE_NAME)
        if FILE_NAME in documents and (version := fields.pop("version", None)) not in VERSIONS:
            raise QuickthawError(
                f"{FILE_NAME} has the version {version!r:.40}, and only 1 and 2 are known; "
                "correct it, or upgrade quickthaw"
            )
        for name, value in fields.items():
            if not _is_valid(name, value):
                raise QuickthawError(f"the pooling cannot have {name} = {value!r:.40}; correct it")
        if unknown := [each for each in fields.get("modes", ()) if str(each) not in _MODES]:
            mode = unknown[0]
            raise QuickthawError(
                f"the pooling mode {mode!r:.40} is not supported; use one of {', '.join(_MODES)}"
            )
        return cls(**fields)

    def width(self, hidden: int) -> int:
        """Returns the length of an uncut vector, from the width of the hidden states."""
        return int(self.dense[-1]["width"]) if self.dense else hidden * len(self.modes)

    def prompt(self, name: str | None) -> str:
        """Returns the prompt of that name, or the default one for None."""
        if name is None:
            return self.prefix
        if not self.prompts:
            raise InvalidRequest(
                f"the model has no named prompts, and so none for {name!r:.40}; leave that out, "
                "and put any prefix that the model needs in the text"
            )
        has_usual = any(each in self.prompts for each in chain(*_USUAL_PROMPTS.values()))
        if name not in self.prompts and not (has_usual and name in _USUAL_PROMPTS):
            raise InvalidRequest(
                f"the model has no prompt named {name!r:.40}; use one of {', '.join(self.prompts)}"
            )
        return next(filter(None, map(self.prompts.get, _USUAL_PROMPTS.get(name, [name]))), "")

    def vector(
        self, rows: Floats, dense: Callable[[Floats], Floats], dimensions: int, skipped: int = 0
    ) -> Floats:
        """Pools the rows after `skipped`, applies `dense`, cuts the vector, and normalizes it."""
        skipped = min(skipped, len(rows) - 1)
        vector = np.concatenate([_MODES[mode](rows[skipped:], skipped) for mode in self.modes])
        vector = (dense(vector) if self.dense else vector)[:dimensions]
        return vector / max(float(np.linalg.norm(vector)), 1e-12) if self.normalizes else vector


def _is_valid(name: str, value: Any) -> bool:
    match name, value:
        case ("modes", [_, *_]) | ("dense", list()) | ("prefix", str()):
            return True
        case ("normalizes" | "lowercases" | "skips_prompt", bool()) | (
            "max_tokens" | "dimensions",
            None,
        ):
            return True
        case "max_tokens" | "dimensions", int():
            return bool(value > (1 if name == "max_tokens" else 0))
        case "prompts", dict():
            return all(isinstance(each, str) for each in value.values())
    return False
