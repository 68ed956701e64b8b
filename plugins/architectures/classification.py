"""Implements sequence-classification heads, which turn hidden states into a logit for each label.

A head runs once for each sequence, so it runs in numpy, and its weights stay in float32.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickthaw import Classifier, Module, ops

from .config import size_of

Floats = NDArray[np.float32]
Weights = Callable[[str], Floats]

_MOST_LABELS = 1 << 20
_erf = np.vectorize(math.erf, otypes=[np.float32])


def _gelu_tanh(x: Floats) -> Floats:
    result: Floats = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return result


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "identity": lambda x: x,
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "tanh": np.tanh,
}
_POOLINGS: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(axis=0),
}
_BY_PROBLEM_TYPE: dict[str, Literal["softmax", "sigmoid", "identity"]] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "identity",
}


class Dense(NamedTuple):
    """Applies a linear layer to one vector, and then its activation."""

    name: str
    shape: tuple[int, int]  # outputs and inputs
    activation: str = "linear"
    bias: bool = True

    def __call__(self, x: Floats, weights: Weights) -> Floats:
        # BLAS would start threads of its own, which compete with the backend's.
        x = np.einsum("oi,i", weights(f"{self.name}.weight"), x)
        return _ACTIVATIONS[self.activation](x + weights(f"{self.name}.bias") if self.bias else x)


class Norm(NamedTuple):
    """Applies a head's LayerNorm."""

    name: str
    shape: tuple[int]
    epsilon: float
    bias: bool = True

    def __call__(self, x: Floats, weights: Weights) -> Floats:
        scaled: Floats = (x - x.mean()) / np.sqrt(x.var() + self.epsilon)
        scaled *= weights(f"{self.name}.weight")
        if self.bias:
            scaled += weights(f"{self.name}.bias")
        return scaled


class Head:
    """Pools a sequence's hidden states, and passes the vector through `layers`."""

    def __init__(self, *layers: Dense | Norm, pooling: str = "cls") -> None:
        self._layers, self._pooling = layers, pooling
        check_activations(layers)

    def declare(self, weights: Module) -> None:
        """Makes the head's tensors part of the model."""
        declare(self._layers, weights)

    def classifier(self, config: Mapping[str, Any]) -> Classifier:
        labels = labels_of(config)
        activation = _activation_of(config, len(labels))
        last_only, first_only = self._pooling == "last", self._pooling == "cls"
        return Classifier(labels, activation, self._logits, last_only, first_only)

    def _logits(self, rows: Floats, weights: Weights) -> Floats:
        x = _POOLINGS[self._pooling](rows)
        for layer in self._layers:
            x = layer(x, weights)
        return x


def check_activations(layers: Iterable[Dense | Norm]) -> None:
    for each in layers:
        if isinstance(each, Dense) and each.activation not in _ACTIVATIONS:
            raise ValueError(
                f"the activation of {each.name} is {each.activation!r}, and must be one of "
                f"{', '.join(_ACTIVATIONS)}"
            )


def declare(layers: Iterable[Dense | Norm], weights: Module) -> None:
    """Makes the layers' tensors part of the model."""
    for each in layers:
        ops.tensor(weights[each.name].weight, *each.shape)
        if each.bias:
            ops.tensor(weights[each.name].bias, each.shape[0])


def classifier_names(config: Mapping[str, Any]) -> list[str]:
    """Returns those of a config's `architectures` that classify anything."""
    return [name for name in config.get("architectures") or () if "Classif" in name]


def has_classifier(config: Mapping[str, Any]) -> bool:
    """Says whether a config names a sequence classifier. It refuses other kinds of classifier."""
    names = classifier_names(config)
    for name in names:
        if not name.endswith("ForSequenceClassification"):
            raise ValueError(f"{name} is no classifier of whole sequences, as a supported one is")
    return bool(names)


def labels_of(config: Mapping[str, Any]) -> Sequence[str]:
    """Returns the labels in the order of the logits."""
    named = {int(index): str(label) for index, label in (config.get("id2label") or {}).items()}
    count = size_of(config, "num_labels", len(named) or 2)
    if count > _MOST_LABELS:
        raise ValueError(f"num_labels is {count:,}, and must be at most {_MOST_LABELS:,}")
    if len(named) != count:  # transformers drops the names too
        return [f"LABEL_{index}" for index in range(count)]
    if named.keys() != set(range(count)):
        raise ValueError(f"the keys of id2label are not the numbers from 0 to {count - 1}")
    return [named[index] for index in range(count)]


def _activation_of(
    config: Mapping[str, Any], labels: int
) -> Literal["softmax", "sigmoid", "identity"]:
    """Chooses as transformers' pipeline does, unless only sentence-transformers' keys say."""
    if not (problem := config.get("problem_type")):
        stated = (config.get("sentence_transformers") or {}).get("activation_fn")
        stated = stated or config.get("sbert_ce_default_activation_function") or ""
        return "sigmoid" if labels == 1 or stated.endswith(".Sigmoid") else "softmax"
    if problem not in _BY_PROBLEM_TYPE:
        raise ValueError(
            f"problem_type is {problem!r}, and must be one of {', '.join(_BY_PROBLEM_TYPE)}"
        )
    return "sigmoid" if labels == 1 and problem != "regression" else _BY_PROBLEM_TYPE[problem]
