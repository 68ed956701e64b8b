"""Implements Whisper: an encoder of log-mel spectrograms, and a decoder that attends to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quickthaw import Architecture, Audio, Module, Tensor, Value, json_document, ops

from .activations import activation_of
from .classification import classifier_names
from .config import size_of
from .tensors import Tensors

_EPSILON = 1e-5
_TAPS = 3  # of each of the encoder's two convolutions


class Whisper(Architecture):
    """Gives each token's logits, followed by its queries in the `alignment_heads`.

    Those are the cross-attention heads that follow the speech, from which words get their times.
    """

    transcribes = True
    kept_dense = ("*.embed_positions.*",)
    alignment_keys = "decoder.alignment_keys.weight"

    def __init__(self, config: Mapping[str, Any]) -> None:
        if classifier_names(config):
            raise ValueError("Whisper's audio classifiers are not supported")
        self.config, self.vocabulary = config, size_of(config, "vocab_size")
        self.width, self.mel_bins = size_of(config, "d_model"), size_of(config, "num_mel_bins", 80)
        self.layers = size_of(config, "decoder_layers")
        self.head_size = self._head_size("decoder")
        self.activate = activation_of(config, "activation_function", "gelu")
        self.audio_positions = size_of(config, "max_source_positions", 1500)
        self.text_positions = size_of(config, "max_target_positions", 448)
        self.audio_tokens = -(-self.audio_positions // 32) * 32  # as `ops.cross_attention` pads
        self.context_length = self.audio_tokens + self.text_positions
        self.median_filter_width = size_of(config, "median_filter_width", 7)
        self.alignment_heads: list[tuple[int, int]] = []  # each is a layer and a head
        if config.get("tie_word_embeddings", True):
            self.tied = {"proj_out.weight": "decoder.embed_tokens.weight"}

    def audio(self, documents: Mapping[str, str]) -> Audio:
        listed = json_document(documents, "generation_config.json").get("alignment_heads") or ()
        heads = sorted({(layer, head) for layer, head in listed})
        count = self.width // self.head_size
        # Some distilled models list the heads of their teacher, which they lack.
        if all(layer in range(self.layers) and head in range(count) for layer, head in heads):
            self.alignment_heads = heads
        frames_width = (2 * _TAPS - 1) * self.mel_bins
        return Audio(self._encoder, frames_width + 1, dense=("*.conv1.*", *self.kept_dense))

    def renamed(self, tensor: str) -> str:
        return tensor.removeprefix("model.")

    def converted(self, name: str, tensor: Tensor) -> Tensor:
        """Turns a convolution's [outputs, inputs, taps] into [outputs, taps * inputs]."""
        if len(tensor.shape) != 3:
            return tensor
        outputs, inputs, _ = tensor.shape
        values = tensor.values(0, outputs * inputs).reshape(tensor.shape)
        return Tensor.of(values.mT.reshape(outputs, -1))

    def arranged(self, tensors: Tensors) -> Tensors:
        """Adds a float32 copy of the rows that make the alignment heads' keys."""
        rows, size = [], self.head_size
        for layer, head in self.alignment_heads:
            keys = tensors.get(f"decoder.layers.{layer}.encoder_attn.k_proj.weight")
            if not keys or keys.shape != (self.width, self.width):
                return tensors  # the build then names the tensor that is at fault
            rows.append(keys.values(head * size, (head + 1) * size))
        if not rows:
            return tensors
        return {self.alignment_keys: Tensor.of(np.concatenate(rows).reshape(-1)), **tensors}

    def text(self, weights: Module, tokens: Value) -> Value:
        own, width = weights.decoder, self.width
        x = ops.embedding(tokens, own.embed_tokens, self.vocabulary, width)
        x = x + ops.position_embedding(tokens, own.embed_positions, self.text_positions, width)
        for index, layer in enumerate(ops.layers(own.layers, self.layers)):
            x, alignment = self._split_queries(x)
            queries, keys, values = self._projections(x, layer)
            cache = ops.kv_cache(keys, values, self.head_size)
            x = x + self._linear(ops.attention(queries, cache), layer.self_attn.out_proj)
            cross = layer.encoder_attn
            normed = ops.layer_norm(x, layer.encoder_attn_layer_norm, _EPSILON)
            queries = self._linear(normed, cross.q_proj)
            mixed = ops.cross_attention(
                queries, cache, cross.k_proj, cross.v_proj, self.audio_positions
            )
            x = self._mlp(x + self._linear(mixed, cross.out_proj), layer, "decoder")
            for head in (head for at, head in self.alignment_heads if at == index):
                alignment.append(_columns(queries, head * self.head_size, self.head_size))
            x = ops.join(x, *alignment)
        x, alignment = self._split_queries(x)
        if alignment:
            heads = len(self.alignment_heads)
            ops.tensor(weights[self.alignment_keys], heads, self.head_size, width)
        normed = ops.layer_norm(x, own.layer_norm, _EPSILON)
        return ops.join(ops.linear(normed, weights.proj_out, self.vocabulary), *alignment)

    def _encoder(self, weights: Module, rows: Value, ids: Value) -> Value:
        """Encodes a row for each position: the five frames that it sees, and then a flag.

        The flag is 0 at the first position, where the second convolution reads padding.
        """
        own, bins, size = weights.encoder, self.mel_bins, self._head_size("encoder")
        before, *others = (
            ops.gelu(self._linear(_columns(rows, tap * bins, _TAPS * bins), own.conv1))
            for tap in range(_TAPS)
        )
        flags = ops.repeat(_columns(rows, rows.width - 1, 1), self.width)
        x = ops.gelu(self._linear(ops.join(before * flags, *others), own.conv2))
        x = x + ops.embedding(ids, own.embed_positions, self.audio_positions, self.width)
        for layer in ops.layers(own.layers, size_of(self.config, "encoder_layers")):
            mixed = ops.self_attention(*self._projections(x, layer), size, allows_int8=True)
            x = self._mlp(x + self._linear(mixed, layer.self_attn.out_proj), layer, "encoder")
        return ops.layer_norm(x, own.layer_norm, _EPSILON)

    def _projections(self, x: Value, layer: Module) -> tuple[Value, Value, Value]:
        """Returns the queries, keys and values of a layer's self-attention."""
        x, own = ops.layer_norm(x, layer.self_attn_layer_norm, _EPSILON), layer.self_attn
        queries, keys = self._linear(x, own.q_proj), ops.linear(x, own.k_proj, self.width)
        return queries, keys, self._linear(x, own.v_proj)

    def _mlp(self, x: Value, layer: Module, side: str) -> Value:
        normed = ops.layer_norm(x, layer.final_layer_norm, _EPSILON)
        hidden = ops.linear(normed, layer.fc1, size_of(self.config, f"{side}_ffn_dim"), bias=True)
        return x + self._linear(self.activate(hidden), layer.fc2)

    def _linear(self, x: Value, module: Module) -> Value:
        return ops.linear(x, module, self.width, bias=True)

    def _split_queries(self, x: Value) -> tuple[Value, list[Value]]:
        """Splits the hidden states from any alignment queries that earlier layers appended."""
        if x.width == self.width:
            return x, []
        x, *alignment = ops.split(x, self.width, x.width - self.width)
        return x, alignment

    def _head_size(self, side: str) -> int:
        size, rest = divmod(self.width, size_of(self.config, f"{side}_attention_heads"))
        if rest:
            raise ValueError(f"d_model is no multiple of {side}_attention_heads")
        return size


def _columns(x: Value, start: int, count: int) -> Value:
    widths = filter(None, (start, count, x.width - start - count))
    return ops.split(x, *widths)[bool(start)]
