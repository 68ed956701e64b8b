"""Implements Qwen3.5's multi-token prediction (MTP) head, which drafts for its own model."""

from collections.abc import Mapping
from typing import Any

from quickthaw import Module, Value, ops

from .qwen3_5 import Qwen35, Qwen35Moe
from .qwen3_vl import Qwen35Vl, Qwen35VlMoe
from .tensors import with_prefix


class Qwen35Mtp(Qwen35):
    """Predicts the token after next, from the model's hidden state and the next token.

    It is one layer of full attention, between the model's own embedding and LM head.
    """

    ignored = ("model.layers.*", "model.norm.*", "visual.*")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if self.config.get("mtp_num_hidden_layers") not in (None, 0, 1):
            raise ValueError("mtp_num_hidden_layers above 1 is not supported")
        if self.config.get("mtp_use_dedicated_embeddings"):
            raise ValueError("mtp_use_dedicated_embeddings is not supported")
        self.layer_types = ["full_attention"]

    def renamed(self, tensor: str) -> str:
        return with_prefix(super().renamed(tensor), {"model.mtp.": "mtp."})

    def vision(self, documents: Mapping[str, str]) -> Any:
        return None

    def text(self, weights: Module, tokens: Value) -> Value:
        own, table = weights.mtp, weights.model.embed_tokens
        x = self.embed(tokens, table)  # each step replaces these rows with hidden states
        for layer in ops.layers(own.layers, 1):
            embedded = self.norm(self.embed(tokens, table), own.pre_fc_norm_embedding)
            both = ops.join(embedded, self.norm(x, own.pre_fc_norm_hidden))
            x = self.layer(ops.linear(both, own.fc, self.width), layer, 0)
        return ops.linear(self.norm(x, own.norm), weights.lm_head, self.vocabulary)


class Qwen35MoeMtp(Qwen35Mtp, Qwen35Moe):
    pass


class Qwen35VlMtp(Qwen35Mtp, Qwen35Vl):
    pass


class Qwen35VlMoeMtp(Qwen35Mtp, Qwen35VlMoe):
    pass
