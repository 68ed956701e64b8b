"""Defines the task that scores documents against a query.

Requests are validated while a cold start downloads, so this module imports nothing slow until it
has a model.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from quickthaw import PromptTooLong, Runtime, Task, TaskContext, TokenInputs

from ..inputs import collect
from ..model_kinds import require
from .request import RerankRequest
from .settings import is_qwen3_reranker

if TYPE_CHECKING:
    from ..classify.head import Floats


class RerankTask(Task):
    """Yields one array with each document's score from 0 to 1, in the order given.

    A request has `query` and `documents`, and optionally `instruction`, `truncate`,
    `max_tokens_per_doc` and `max_total_tokens`. Its `truncate_hint` is added to the refusal of a
    long document, for clients that have another name for `truncate`.
    """

    def __init__(self, runtime: Runtime) -> None:
        require(runtime, "rerank")
        from .cross_encoder import CrossEncoder
        from .qwen3 import Qwen3Reranker

        super().__init__(runtime)
        self._reranker = (Qwen3Reranker if is_qwen3_reranker(runtime) else CrossEncoder)(runtime)

    @classmethod
    def validate(cls, request: Mapping[str, Any]) -> None:
        RerankRequest.parse(request)

    def run(self, request: Mapping[str, Any], context: TaskContext) -> Iterator["Floats"]:
        parsed, most = RerankRequest.parse(request), request.get("max_total_tokens")
        tokenized = self._reranker.tokenized(parsed)
        try:
            sequences = collect(tokenized, "document", most, context)
        except PromptTooLong as error:
            hint = request.get("truncate_hint")
            raise PromptTooLong(f"{error} ({hint})" if hint else str(error)) from None
        return self._scores(sequences, context)

    def _scores(self, sequences: Sequence[TokenInputs], context: TaskContext) -> Iterator["Floats"]:
        yield self._reranker.scores(sequences, context)
