"""Gives any architecture the head that its checkpoint has: a pooling, or a decoder's classifier."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from quickthaw import (
    Architecture,
    Module,
    QuickthawError,
    Tensor,
    Value,
    Vision,
    json_document,
)
from quickthaw.graph.ir import Weight
from quickthaw.graph.nodes import Custom, Linear, Parameter

from .classification import (
    Dense,
    Floats,
    Head,
    Weights,
    check_activations,
    classifier_names,
    declare,
    has_classifier,
    labels_of,
)
from .tensors import Tensors

_POOLING = "pooling.json"
_CROSS_ENCODER = "config_sentence_transformers.json"


def with_head(kind: type[Architecture], documents: Mapping[str, str]) -> Architecture:
    """Returns the architecture of a model with a pooling, or whose config names a classifier."""
    config = json_document(documents, "config.json")
    if _POOLING in documents:
        return _with_pooling(kind, config, json_document(documents, _POOLING))
    if _CROSS_ENCODER in documents:
        config["sentence_transformers"] = json_document(documents, _CROSS_ENCODER)
    architecture = kind(config)
    if architecture.embeds or not has_classifier(config):
        return architecture
    return _DecoderWithScore(architecture, config)


def _with_pooling(
    kind: type[Architecture], config: Mapping[str, Any], pooling: Mapping[str, Any]
) -> Architecture:
    if classifier_names(config):  # sentence-transformers drops such a head
        config = {**config, "architectures": []}
    architecture, name = kind(config), config["model_type"]
    if not architecture.embeds:
        raise QuickthawError(
            f"the model has a pooling, but {name!r} is not supported for embeddings; "
            f"use another model, or install a plugin that provides {name}:embedding"
        )
    if most := pooling.get("max_tokens"):
        architecture.context_length = min(most, architecture.context_length)
    return _WithDenseModules(architecture, pooling) if pooling.get("dense") else architecture


class _Wrapper(Architecture):
    """Runs another architecture, and adds the tensors of `modules` to its own."""

    embeds = True

    def __init__(self, inner: Architecture, *modules: str) -> None:
        self.inner, self._prefixes = inner, tuple(f"{each}." for each in modules)
        self.context_length, self.tied = inner.context_length, inner.tied
        self.ignored, self.kept_dense = inner.ignored, inner.kept_dense
        self.optional_tower = inner.optional_tower

    def renamed(self, tensor: str) -> str:
        return tensor if tensor.startswith(self._prefixes) else self.inner.renamed(tensor)

    def converted(self, name: str, tensor: Tensor) -> Tensor:
        return tensor if name.startswith(self._prefixes) else self.inner.converted(name, tensor)

    def arranged(self, tensors: Tensors) -> Tensors:
        return self.inner.arranged(tensors)

    def vision(self, documents: Mapping[str, str]) -> Vision | None:
        return self.inner.vision(documents)


class _DenseModule(NamedTuple):
    """Describes one of sentence-transformers' Dense modules, as pooling.json does."""

    name: str  # starts the names of its tensors
    width: int
    bias: bool = False
    activation: str = "identity"
    residual: bool = False  # whether the input is added, through a matrix if its width differs

    @classmethod
    def of(cls, fields: Any) -> Self:
        try:
            check_activations((module := cls(**fields)).layers(1))
        except (TypeError, ValueError) as error:
            raise QuickthawError(
                f"the pooling cannot have the Dense module {fields!r:.120} ({error}); correct it"
            ) from None
        return module

    def layers(self, inputs: int) -> list[Dense]:
        """Returns the layers whose results are added up."""
        shape = self.width, inputs
        layers = [Dense(f"{self.name}.linear", shape, self.activation, self.bias)]
        if self.residual and inputs != self.width:
            layers.append(Dense(f"{self.name}.residual", shape, bias=False))
        return layers

    def __call__(self, x: Floats, weights: Weights) -> Floats:
        result: Floats = np.sum([each(x, weights) for each in self.layers(len(x))], axis=0)
        return result + x if self.residual and len(x) == self.width else result


class _WithDenseModules(_Wrapper):
    """Adds sentence-transformers' Dense modules, which come after the pooling."""

    def __init__(self, inner: Architecture, pooling: Mapping[str, Any]) -> None:
        self._modules = [*map(_DenseModule.of, pooling["dense"])]
        self._modes = len(pooling.get("modes") or ["mean"])
        super().__init__(inner, *(each.name for each in self._modules))

    def text(self, weights: Module, tokens: Value) -> Value:
        hidden = self.inner.text(weights, tokens)
        width = hidden.width * self._modes
        for each in self._modules:
            declare(each.layers(width), weights)
            width = each.width
        return hidden

    def after_pooling(self, vector: Floats, weights: Weights) -> Floats:
        """Applies the modules. The embed task calls this."""
        for each in self._modules:
            vector = each(vector, weights)
        return vector


class _DecoderWithScore(_Wrapper):
    """Replaces a decoder's output head with `score`, which reads the last token."""

    def __init__(self, inner: Architecture, config: Mapping[str, Any]) -> None:
        super().__init__(inner, "score")
        self.ignored = (*inner.ignored, "*lm_head.*")
        self._labels = len(labels_of(config))
        self.classifier = self._head(width=0).classifier(config)  # only `declare` needs the width

    def text(self, weights: Module, tokens: Value) -> Value:
        hidden = _without_output_head(self.inner.text(weights, tokens))
        self._head(hidden.width).declare(weights)
        return hidden

    def _head(self, width: int) -> Head:
        return Head(Dense("score", (self._labels, width), bias=False), pooling="last")


def _without_output_head(logits: Value) -> Value:
    """Returns the input of the last matrix before the logits, and forgets that matrix."""
    head, trace = logits, logits.trace
    while not (weights := _linear_weights(head)):
        head = head.inputs[0]
    for name, _ in weights:
        trace.uses[name] -= 1
        if not trace.uses[name]:
            del trace.weights[name], trace.first_layers[name]
    return head.inputs[0]


def _linear_weights(node: Value) -> list[Weight]:
    if isinstance(node, Custom) and node.name == "linear":  # a plugin's kernel stands for the op
        return [each.weight for each in node.arguments if isinstance(each, Parameter)]
    return [each for each in (node.weight, node.bias) if each] if isinstance(node, Linear) else []
