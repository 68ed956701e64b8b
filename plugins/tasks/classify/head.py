"""Runs texts, or pairs of texts, through a model with a classification head."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from quickthaw import Runtime, TaskContext, TokenInputs, json_document

from ..tokenization.batches import leading_ids_of_each
from ..tokenization.special_tokens import SpecialTokens
from ..tokenization.tokenizer import Tokenizer
from ..tokenization.truncation import fitted

Floats = NDArray[np.float32]


class Head:
    """Tokenizes the inputs of one model's head, and computes its logits. Threads share it."""

    def __init__(self, runtime: Runtime) -> None:
        assert runtime.architecture.classifier
        self._runtime, self._classifier = runtime, runtime.architecture.classifier
        self._tokenizer = tokenizer = cast(Tokenizer, runtime.tokenizer)
        self._special_tokens = {n: SpecialTokens(tokenizer, is_pair=n == 2) for n in (1, 2)}
        self._pad = json_document(runtime.documents, "config.json").get("pad_token_id")
        names = json_document(runtime.documents, "tokenizer_config.json").get("model_input_names")
        self._has_types = not isinstance(names, list) or "token_type_ids" in names
        self.labels = self._classifier.labels

    def ids(self, texts: Iterable[str], prompt: str = "") -> Iterator[list[int]]:
        """Yields as many of each text's ids as can matter. Only `prompt` has special tokens."""
        start = self._tokenizer.control_tokens.own(prompt)
        whole = (start + each for each in texts)
        return leading_ids_of_each(self._tokenizer, whole, self._runtime.context)

    def inputs(self, texts: Sequence[Sequence[int]], truncate: bool) -> TokenInputs:
        """Joins the ids of one text or of a pair into a sequence that fits the context."""
        special = self._special_tokens[len(texts)]
        inputs = special.around(fitted(texts, special.count, self._runtime.context, truncate))
        if not self._classifier.last_only:
            return inputs if self._has_types else TokenInputs(inputs.tokens)
        tokens = list(inputs.tokens)
        while len(tokens) > 1 and tokens[-1] == self._pad:  # transformers skips these too
            tokens.pop()
        return TokenInputs(tokens)

    def logits(self, sequences: Sequence[TokenInputs], context: TaskContext) -> Floats:
        """Returns logits of shape [sequences, labels]."""
        runtime, classifier = self._runtime, self._classifier
        logits = np.empty((len(sequences), len(self.labels)), np.float32)
        results = runtime.forward(sequences, context, classifier.last_only, classifier.first_only)
        for index, rows in enumerate(results):
            logits[index] = classifier.logits(rows, runtime.weight)
        return logits

    def probabilities(self, logits: Floats) -> NDArray[Any]:
        """Applies the head's activation. A regression has none."""
        if self._classifier.activation == "softmax":
            weights = np.exp(logits - logits.max(axis=1, keepdims=True))
            return np.asarray(weights / weights.sum(axis=1, keepdims=True))
        return sigmoid(logits) if self._classifier.activation == "sigmoid" else logits


def sigmoid(logits: Floats) -> Floats:
    return cast(Floats, np.exp(-np.logaddexp(0, -logits)))  # which cannot overflow
