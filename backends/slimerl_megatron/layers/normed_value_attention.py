"""Computes attention whose values are normed too, and whose heads may differ from other layers'."""

import copy
from typing import Any

from megatron.core.transformer import TransformerConfig
from torch import Tensor

from slimerl.config.architecture import Architecture
from slimerl_megatron.device import fused
from slimerl_megatron.layers.attention import Attention
from slimerl_megatron.layers.linear import NormColumnLinear, build_linear, rms_norm
from slimerl_megatron.layers.rope import rotate


class NormedValueAttention(Attention):
    def __init__(self, config: TransformerConfig, *, model: Architecture, **kwargs: Any) -> None:
        config = copy.copy(config)
        config.num_query_groups = model.kv_heads
        config.kv_channels = model.head_dim
        super().__init__(config, model=model, **kwargs)
        if model.keys_are_values:
            rows = (model.heads + model.kv_heads) * model.head_dim
            self.linear_qkv = build_linear(NormColumnLinear, model.hidden, rows, config)

    def _query_key_value(self, mixed: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        model = self.architecture
        queries = model.heads // model.kv_heads
        return _norm_and_rotate(
            mixed, cos, sin, queries=queries, norms=self._head_norms(), eps=model.norm_eps
        )


@fused
def _norm_and_rotate(
    mixed: Tensor, cos: Tensor, sin: Tensor, *, queries: int, norms: tuple[Tensor, Tensor], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values in `mixed`, which is [tokens, groups, slots, head_dim].

    A group's slots hold its queries, then its key, then its value. If the last is missing, the key serves.
    """
    query = rotate(rms_norm(mixed[:, :, :queries].float(), norms[0], eps), cos, sin)
    key = rotate(rms_norm(mixed[:, :, queries].float(), norms[1], eps), cos, sin)
    value = rms_norm(mixed[:, :, -1], 1.0, eps)
    return query.to(mixed.dtype).flatten(1, 2), key.to(mixed.dtype), value
