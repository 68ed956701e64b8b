"""Tokenizes texts, runs them through the model, and pools their hidden states."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from quickthaw import InvalidRequest, Runtime, TaskContext, TokenInputs

from ..inputs import collect
from ..tokenization.batches import batched_ids
from ..tokenization.control_tokens import check_unicode
from ..tokenization.special_tokens import SpecialTokens
from ..tokenization.tokenizer import Tokenizer
from ..tokenization.truncation import fitted, leading_ids
from .inputs import Input, check_dimensions, check_prompt_name, plain_inputs
from .pooling import Floats, Pooling


class Embedder:
    """Makes the embeddings of one model. Threads share it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pooling = Pooling.of(runtime.documents)
        self._tokenizer = cast(Tokenizer, runtime.tokenizer)
        self._special_tokens = SpecialTokens(self._tokenizer, is_pair=False)
        self._dimensions = self._pooling.width(runtime.width)
        self._vocabulary, self._context = runtime.vocabulary, runtime.context

    def run(self, request: Mapping[str, Any], context: TaskContext) -> Iterator[Floats]:
        dimensions, most = request.get("dimensions"), request.get("max_total_tokens")
        check_dimensions(dimensions)
        if dimensions and dimensions > self._dimensions:
            raise InvalidRequest(
                f"dimensions is {dimensions}, and the model has {self._dimensions}; ask for fewer"
            )
        inputs, name = plain_inputs(request["input"]), request.get("prompt_name")
        check_prompt_name(name, inputs)
        prompt, truncate = self._pooling.prompt(name), bool(request.get("truncate"))
        ids = batched_ids(self._tokenizer, (self._text_or_empty(each, prompt) for each in inputs))
        tokenized = (self._inputs(each, prompt, truncate, next(ids)) for each in inputs)
        sequences = collect(tokenized, "input", most, context)
        skipped = self._prompt_length(prompt) if prompt and self._pooling.skips_prompt else 0
        starts = [skipped if isinstance(each, str) else 0 for each in inputs]
        length = min(dimensions or self._pooling.dimensions or self._dimensions, self._dimensions)
        return self._vectors(sequences, starts, length, context)

    def _vectors(
        self, sequences: Sequence[TokenInputs], starts: list[int], length: int, context: TaskContext
    ) -> Iterator[Floats]:
        """Yields the vectors. The pooling of each sequence begins at its item of `starts`."""
        vectors, modes = np.empty((len(sequences), length), np.float32), {*self._pooling.modes}
        last_only, first_only = modes == {"lasttoken"}, modes == {"cls"} and not any(starts)
        states = self._runtime.forward(sequences, context, last_only, first_only=first_only)
        for index, rows in enumerate(states):
            vectors[index] = self._pooling.vector(rows, self._dense, length, starts[index])
        yield vectors

    def _dense(self, vector: Floats) -> Floats:
        architecture: Any = self._runtime.architecture  # which a pooling's Dense modules extend
        return cast(Floats, architecture.after_pooling(vector, self._runtime.weight))

    def _prompt_length(self, prompt: str) -> int:
        """Returns the number of a prompt's tokens, with any special ones before it."""
        ids = self._inputs("", prompt, truncate=True).tokens
        return len(ids) - (ids[-1] in self._tokenizer.skipped_tokens) if ids else 0

    def _text(self, given: str, prompt: str) -> str:
        """Puts the prompt before a text. Only the prompt has special tokens."""
        check_unicode(given)
        if self._pooling.lowercases:
            prompt, given = prompt.lower(), given.lower()
        return self._tokenizer.control_tokens.own(prompt) + given if prompt else given

    def _text_or_empty(self, given: Input, prompt: str) -> str:
        """Returns "" for token ids, and for an invalid text, which `_inputs` refuses in turn."""
        with suppress(InvalidRequest):
            return self._text(given, prompt) if isinstance(given, str) else ""
        return ""

    def _inputs(
        self, given: Input, prompt: str, truncate: bool, ids: Sequence[int] | None = None
    ) -> TokenInputs:
        """Returns an input's tokens. Any `ids` are those of its `_text`."""
        if not isinstance(given, str):
            (ids,) = fitted([given], 0, self._context, truncate)
            return TokenInputs(self._checked(ids))
        if not ids:
            text = self._text(given, prompt)
            ids = leading_ids(self._tokenizer.encode_rendered, text, self._context)
        special = self._special_tokens
        inputs = special.around(fitted([ids], special.count, self._context, truncate))
        return TokenInputs(self._checked(inputs.tokens))

    def _checked(self, ids: Sequence[int]) -> Sequence[int]:
        for index in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= index < self._vocabulary:
                raise InvalidRequest(
                    f"the token id {index} is outside the model's vocabulary of "
                    f"{self._vocabulary:,}; send text, or use this model's tokenizer"
                )
        return ids
