"""Maps Qwen3.5's GGUF keys and tensors to transformers'."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from quickthaw import Architecture, Tensor

from .gguf import GgufDialect, Settings, layer_of, of_vector, vector
from .qwen3_5 import Qwen35
from .tensors import Tensors, as_depthwise, picked

_MTP_NAMES = {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}


class Qwen35InGguf(GgufDialect):
    model_type = "qwen3_5_text"
    layer_names: ClassVar[Mapping[str, str]] = {
        **GgufDialect.layer_names,
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_a": "linear_attn.A_log",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_dt": "linear_attn.dt_bias",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }

    def config(self, settings: Settings, tensors: Tensors) -> dict[str, Any]:
        if settings.get("ssm.v_head_reordered") is False:
            raise ValueError("ssm.v_head_reordered false is not supported")
        if isinstance(counts := settings.get("attention.head_count_kv"), list):  # from Ollama
            kinds = {"attention.recurrent_layers": [not count for count in counts]}
            settings = {**settings, **kinds, "attention.head_count_kv": max(counts)}
        config, heads = super().config(settings, tensors), settings["ssm.time_step_rank"]
        layers = settings["block_count"] - settings.get("nextn_predict_layers", 0)
        recurrent = settings.get("attention.recurrent_layers", [])[:layers]
        return config | {
            "num_hidden_layers": layers,
            "layer_types": [f"{'linear' if flag else 'full'}_attention" for flag in recurrent],
            "full_attention_interval": settings.get("full_attention_interval", 4),
            "linear_conv_kernel_dim": settings["ssm.conv_kernel"],
            "linear_num_key_heads": settings["ssm.group_count"],
            "linear_key_head_dim": settings["ssm.state_size"],
            "linear_num_value_heads": heads,
            "linear_value_head_dim": settings["ssm.inner_size"] // heads,
            "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        }

    def tensors(self, config: Settings, stored: Tensors) -> dict[str, Tensor]:
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        fused = {
            "attn_qkv_gate": ("attn_qkv", "attn_gate", heads * size),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", heads),
        }
        found, orders = {}, {}
        for name, tensor in stored.items():
            layer, module = layer_of(name)
            if module in fused:
                *names, last = fused[module]
                halves = np.split(np.arange(tensor.shape[0]), [-last])
                for each, rows in zip(names, halves, strict=True):
                    found[name.replace(module, each)] = picked(tensor, rows)
            elif layer is None or layer < config["num_hidden_layers"]:
                found[name] = tensor
            if module == "ssm_out" and heads != config["linear_num_key_heads"]:
                order = _as_stored(config, tensor.shape[-1], size).astype(np.float32)
                orders[f"{self.renamed(name)}_order"] = of_vector(order)
        # Ollama's files have `mtp.*` tensors too, in a layout of its own.
        found = {name: each for name, each in found.items() if not name.startswith("mtp.")}
        return super().tensors(config, found) | orders | self._mtp_head(config, stored)

    def _mtp_head(self, config: Settings, stored: Tensors) -> dict[str, Tensor]:
        """Returns any multi-token prediction head, which is the block after the model's last."""
        layer, found = config["num_hidden_layers"], {}
        for name, tensor in stored.items():
            ours = self.renamed(name).replace(f"model.layers.{layer}.", "mtp.layers.0.")
            ours = _MTP_NAMES.get(name.removeprefix(f"blk.{layer}."), ours)
            if layer_of(name)[0] == layer and ours.startswith("mtp."):
                found[ours] = self.restored(name, tensor, config)
        return found

    def column_order(self, name: str, model: Architecture) -> NDArray[np.intp] | slice:
        """Returns the index that puts the columns of a GGUF matrix in the checkpoint's order."""
        if layer_of(name)[1] != "ssm_out" or not isinstance(model, Qwen35):
            return slice(None)
        heads = {
            "linear_num_key_heads": model.key_heads,
            "linear_num_value_heads": model.value_heads,
        }
        return _as_stored(heads, model.value_heads * model.value_size, model.value_size).argsort()

    def restored(self, name: str, tensor: Tensor, config: Settings) -> Tensor:
        module, size = layer_of(name)[1], config["linear_value_head_dim"]
        sizes = dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d"), int(size))
        sizes |= dict.fromkeys(("ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"), 1)
        if module in sizes:
            tensor = picked(tensor, _as_stored(config, tensor.shape[0], sizes[module]).argsort())
        if module == "ssm_a":
            with np.errstate(all="ignore"):  # the build names a tensor that is not finite
                return of_vector(np.log(-vector(tensor)))
        if module == "ssm_conv1d":
            return as_depthwise(tensor)
        if module == "ffn_gate_inp_shexp":
            return Tensor((1, tensor.shape[-1]), tensor.encoding, tensor.read)
        is_shifted = name.endswith("norm.weight") and module != "ssm_norm"
        return of_vector(vector(tensor) - 1) if is_shifted else tensor


class Qwen35MoeInGguf(Qwen35InGguf):
    model_type = "qwen3_5_moe_text"
    has_experts = True

    def config(self, settings: Settings, tensors: Tensors) -> dict[str, Any]:
        shared = settings["expert_shared_feed_forward_length"]
        return super().config(settings, tensors) | {"shared_expert_intermediate_size": shared}


def _as_stored(config: Settings, count: int, size: int) -> NDArray[np.intp]:
    """Returns the checkpoint's row index for each of a GGUF tensor's `count` rows.

    The last rows are the value heads, of `size` rows each. Heads that share a key head are
    neighbours in the checkpoint, and are interleaved with the others in the GGUF file.
    """
    first = count - config["linear_num_value_heads"] * size
    if first < 0:
        raise ValueError(f"{count} rows are too few for the heads of ssm.time_step_rank")
    heads = np.arange(first, count).reshape(config["linear_num_key_heads"], -1, size)
    return np.concatenate([np.arange(first), heads.swapaxes(0, 1).ravel()])
