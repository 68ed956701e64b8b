"""Llama 2 and 3, and the models that borrow their shape, such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from quickthaw import Architecture, Module, Value, ops

from .rope import rotary_from_config


class Llama(Architecture):
    ignored = ("*.rotary_emb.inv_freq",)  # a cache of what config.json already says

    def __init__(self, config: Mapping[str, Any]) -> None:
        if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise ValueError(f"hidden_act is {activation!r}, and only silu is supported")
        self.vocabulary = _size(config, "vocab_size")
        self.width = _size(config, "hidden_size")
        self.mlp_width = _size(config, "intermediate_size")
        self.layers = _size(config, "num_hidden_layers")
        self.heads = _size(config, "num_attention_heads")
        self.kv_heads = _size(config, "num_key_value_heads", self.heads)
        self.head_size = _size(config, "head_dim", self.width // self.heads)
        self.epsilon = config.get("rms_norm_eps", 1e-6)
        if not isinstance(self.epsilon, int | float) or not 0 <= self.epsilon < 1:
            raise ValueError(f"rms_norm_eps is {self.epsilon!r}, and must be a small number")
        self.qkv_bias = self.output_bias = bool(config.get("attention_bias"))
        self.mlp_bias = bool(config.get("mlp_bias"))
        self.rotary, self.context_length = rotary_from_config(config, self.head_size)
        if config.get("tie_word_embeddings"):
            self.tied = {"lm_head.weight": "model.embed_tokens.weight"}

    def text(self, weights: Module, tokens: Value) -> Value:
        x = ops.embedding(tokens, weights.model.embed_tokens, self.vocabulary, self.width)
        for index, layer in enumerate(ops.layers(weights.model.layers, self.layers)):
            normed = ops.rms_norm(x, layer.input_layernorm, self.epsilon)
            x = x + self.attention(normed, layer.self_attn, self.window(index))
            normed = ops.rms_norm(x, layer.post_attention_layernorm, self.epsilon)
            x = x + self.mlp(normed, layer.mlp)
        x = ops.rms_norm(x, weights.model.norm, self.epsilon)
        return ops.linear(x, weights.lm_head, self.vocabulary)

    def attention(self, x: Value, weights: Module, window: int | None) -> Value:
        size = self.head_size
        queries = ops.linear(x, weights.q_proj, self.heads * size, bias=self.qkv_bias)
        keys = ops.linear(x, weights.k_proj, self.kv_heads * size, bias=self.qkv_bias)
        values = ops.linear(x, weights.v_proj, self.kv_heads * size, bias=self.qkv_bias)
        cache = ops.kv_cache(ops.rope(keys, self.rotary, size), values, size)
        mixed = ops.attention(ops.rope(queries, self.rotary, size), cache, window=window)
        return ops.linear(mixed, weights.o_proj, self.width, bias=self.output_bias)

    def mlp(self, x: Value, weights: Module) -> Value:
        gate = ops.linear(x, weights.gate_proj, self.mlp_width, bias=self.mlp_bias)
        up = ops.linear(x, weights.up_proj, self.mlp_width, bias=self.mlp_bias)
        return ops.linear(ops.silu(gate) * up, weights.down_proj, self.width, bias=self.mlp_bias)

    def window(self, layer: int) -> int | None:
        return None


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    size = config[key] if default is None else config.get(key) or default
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"{key} is {size!r}, and must be a positive whole number")
    return size
