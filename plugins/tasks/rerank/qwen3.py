"""Scores a query and a document as Qwen3-Reranker does: by how likely "yes" is, against "no"."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from quickthaw import InvalidRequest, PromptTooLong, Runtime, TaskContext, TokenInputs

from ..classify.head import Floats, Head, sigmoid
from ..tokenization.batches import leading_ids_of_each
from ..tokenization.tokenizer import Tokenizer
from ..tokenization.truncation import fitted, leading_ids
from .request import RerankRequest
from .settings import QWEN3_SYSTEM, default_prompt

_PREFIX = f"<|im_start|>system\n{QWEN3_SYSTEM}<|im_end|>\n<|im_start|>user\n"
_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class Qwen3Reranker:
    """Runs the original model, or one whose head has been cut down to "yes" and "no"."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._tokenizer = runtime, cast(Tokenizer, runtime.tokenizer)
        self._head = Head(runtime) if runtime.architecture.classifier else None
        self._prefix, self._suffix = map(self._tokenizer.encode, (_PREFIX, _SUFFIX))
        answers = map(self._tokenizer.id_of, ("yes", "no"))
        self._answers = [each for each in answers if each is not None]
        self._instruction = default_prompt(runtime) or _INSTRUCTION
        if len(self._answers) < 2:
            raise InvalidRequest(
                "the tokenizer lacks the token yes or no; give Qwen3-Reranker's with --tokenizer"
            )

    def tokenized(self, request: RerankRequest) -> Iterator[TokenInputs]:
        """Does as `CrossEncoder.tokenized` does, but only the document is ever cut."""
        encode, context = self._tokenizer.encode_plain, self._runtime.context
        start = (
            f"<Instruct>: {request.instruction or self._instruction}\n"
            f"<Query>: {request.query}\n<Document>:"
        )
        added, taken = len(self._prefix + self._suffix), len(leading_ids(encode, start, context))
        if added + taken >= context:
            raise PromptTooLong(
                f"the instruction and the query leave no room for a document in the context of "
                f"{context:,} tokens; shorten them"
            )
        most = request.max_tokens_per_doc and taken + request.max_tokens_per_doc

        def sequence(ids: list[int]) -> TokenInputs:
            (kept,) = fitted([ids[:most] if most else ids], added, context, request.truncates)
            return TokenInputs([*self._prefix, *kept, *self._suffix])

        texts = (f"{start} {each}" for each in request.documents)
        return map(sequence, leading_ids_of_each(self._tokenizer, texts, context))

    def scores(self, sequences: Sequence[TokenInputs], context: TaskContext) -> Floats:
        if self._head:
            logits = self._head.logits(sequences, context)
        else:
            results = self._runtime.forward(sequences, context, last_only=True)
            logits = np.array([rows[-1, self._answers] for rows in results], "f4").reshape(-1, 2)
        # A head with one label holds the difference already.
        return sigmoid(logits[:, 0] - logits[:, 1:].sum(axis=1))
