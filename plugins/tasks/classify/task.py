"""Defines the task that classifies texts.

Requests are validated while a cold start downloads, so this module imports nothing slow until it
has a model.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from quickthaw import QuickthawError, Runtime, Task, TaskContext, TokenInputs, json_document

from ..inputs import collect, plain_texts
from ..model_kinds import require


class ClassifyTask(Task):
    """Classifies each input, and yields one list with a `{label: probability}` for each.

    A request has `input`, and optionally `truncate` and `max_total_tokens`.
    """

    def __init__(self, runtime: Runtime) -> None:
        if not runtime.architecture.classifier:  # loading makes this task for a cross-encoder too
            require(runtime, "classify")
        from .head import Head

        super().__init__(runtime)
        self._head, self._is_checked = Head(runtime), False

    @classmethod
    def validate(cls, request: Mapping[str, Any]) -> None:
        _texts(request)

    @classmethod
    def default_context(cls, documents: Mapping[str, str]) -> int | None:
        """Returns the length at which transformers truncates, which the model was trained on."""
        length = json_document(documents, "tokenizer_config.json").get("model_max_length")
        return length if type(length) is int and length > 1 else None

    @classmethod
    def inspect(cls, documents: Mapping[str, str]) -> Mapping[str, str]:
        from ..tokenization.tokenizer import load_tokenizer

        load_tokenizer(documents)  # so that a fault in it is reported
        return {}

    def run(
        self, request: Mapping[str, Any], context: TaskContext
    ) -> Iterator[list[dict[str, float]]]:
        if not self._is_checked:
            self._check()
        head, truncate = self._head, bool(request.get("truncate"))
        tokenized = (head.inputs([ids], truncate) for ids in head.ids(_texts(request)))
        sequences = collect(tokenized, "input", request.get("max_total_tokens"), context)
        return self._results(sequences, context)

    def _check(self) -> None:
        require(self.runtime, "classify")
        if len(set(self._head.labels)) < len(self._head.labels):
            raise QuickthawError("id2label in config.json names a label twice; rename one")
        self._is_checked = True

    def _results(
        self, sequences: Sequence[TokenInputs], context: TaskContext
    ) -> Iterator[list[dict[str, float]]]:
        rows = self._head.probabilities(self._head.logits(sequences, context)).tolist()
        yield [dict(zip(self._head.labels, row, strict=True)) for row in rows]


def _texts(request: Mapping[str, Any]) -> list[str]:
    given = request.get("input")
    return plain_texts([given] if isinstance(given, str) else given, "input")
