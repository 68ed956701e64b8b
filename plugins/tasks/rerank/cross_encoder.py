"""Scores a query and a document with a classification head that has one label."""

from collections.abc import Iterator, Sequence

from quickthaw import InvalidRequest, Runtime, TaskContext, TokenInputs

from ..classify.head import Floats, Head, sigmoid
from .request import RerankRequest
from .settings import default_prompt, has_rerank_template


class CrossEncoder:
    """Reads the query and a document as the tokenizer's pair. Threads share it."""

    def __init__(self, runtime: Runtime) -> None:
        if has_rerank_template(runtime):
            raise InvalidRequest(
                "the model reranks with a chat template of its own, and only Qwen3-Reranker's is "
                "supported; use that model, or a cross-encoder without a template"
            )
        self._head, self._prompt = Head(runtime), default_prompt(runtime)

    def tokenized(self, request: RerankRequest) -> Iterator[TokenInputs]:
        """Checks the query at once, and returns each document's sequence as it is asked for."""
        if request.instruction:
            raise InvalidRequest(
                "the model takes no instruction; leave it out, or use Qwen3-Reranker"
            )
        head, most = self._head, request.max_tokens_per_doc
        (query,), documents = head.ids([request.query], self._prompt), head.ids(request.documents)
        return (head.inputs([query, ids[:most]], request.truncates) for ids in documents)

    def scores(self, sequences: Sequence[TokenInputs], context: TaskContext) -> Floats:
        return sigmoid(self._head.logits(sequences, context)[:, 0])
