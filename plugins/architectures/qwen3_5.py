"""Implements Qwen3.5, with three Gated DeltaNet layers for each layer of gated attention."""

from collections.abc import Mapping, Sequence
from typing import Any

from quickthaw import Module, Value, ops

from .config import is_of_type, size_of
from .experts import WithExperts
from .llama import Llama
from .tensors import with_prefix

_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}


class Qwen35(Llama):
    ignored: Sequence[str] = ("mtp.*", "model.mtp.*")  # the MTP head is an artifact of its own
    has_partial_rope = True
    norm_shift = 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({**_DEFAULTS, **config, "mlp_bias": False})
        for key, usual in (("attn_output_gate", [True]), ("output_gate_type", ["silu", "swish"])):
            if config.get(key) not in (None, *usual):
                raise ValueError(f"{key} {config[key]!r} is not supported")
        self.taps = size_of(config, "linear_conv_kernel_dim", 4)
        self.key_heads = size_of(config, "linear_num_key_heads", 16)
        self.key_size = size_of(config, "linear_key_head_dim", 128)
        self.value_heads = size_of(config, "linear_num_value_heads", 32)
        self.value_size = size_of(config, "linear_value_head_dim", 128)
        self.layer_types = config.get("layer_types")
        self.interval = size_of(config, "full_attention_interval", 4)

    def renamed(self, tensor: str) -> str:
        return with_prefix(tensor, {"model.language_model.": "model."})

    def mix(self, x: Value, weights: Module, layer: int) -> Value:
        usually = (layer + 1) % self.interval != 0
        if is_of_type("linear_attention", self.layer_types, layer, usually):
            return self.delta_net(x, weights.linear_attn)
        return super().mix(x, weights, layer)

    def attention(self, x: Value, weights: Module, layer: int) -> Value:
        size, bias = self.head_size, self.qkv_bias
        both = ops.linear(x, weights.q_proj, 2 * self.heads * size, bias=bias)
        keys = ops.linear(x, weights.k_proj, self.kv_heads * size, bias=bias)
        values = ops.linear(x, weights.v_proj, self.kv_heads * size, bias=bias)
        queries, gate = ops.split(both, size, size, heads=self.heads)
        queries, keys = (
            self.norm(queries, weights.q_norm, size),
            self.norm(keys, weights.k_norm, size),
        )
        mixed = self.attend(queries, keys, values, layer=layer) * ops.sigmoid(gate)
        return ops.linear(mixed, weights.o_proj, self.width, bias=self.output_bias)

    def delta_net(self, x: Value, weights: Module) -> Value:
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        joined = ops.linear(x, weights.in_proj_qkv, 2 * keys + values)
        joined = ops.convolution(joined, weights.conv1d, self.taps)
        gate = ops.linear(x, weights.in_proj_z, values)
        mixed = ops.delta_rule(
            *ops.split(self.activate(joined), keys, keys, values),
            steps=ops.linear(x, weights.in_proj_a, self.value_heads),
            strengths=ops.linear(x, weights.in_proj_b, self.value_heads),
            log_rates=weights.A_log,
            step_bias=weights.dt_bias,
            key_size=self.key_size,
        )
        mixed = ops.rms_norm(mixed, weights.norm, self.epsilon, head_size=self.value_size)
        return ops.linear(mixed * ops.silu(gate), weights.out_proj, self.width)


class Qwen35Moe(WithExperts, Qwen35):
    expert_count_keys = ("num_experts",)

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.shared_width = size_of(config, "shared_expert_intermediate_size")

    def feed(self, x: Value, weights: Module, layer: int) -> Value:
        gate = ops.repeat(ops.sigmoid(ops.linear(x, weights.shared_expert_gate, 1)), self.width)
        routed = super().feed(x, weights, layer)
        return routed + self.mlp(x, weights.shared_expert, self.shared_width) * gate
