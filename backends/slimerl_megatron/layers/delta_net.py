"""Computes a gated delta net over prefix trees: a shared prefix hands its state to its children.

Each head keeps a matrix S. A token decays S, moves the value that S holds for the token's key towards the
token's value, and reads S with its query. A recurrence needs all tokens, so under context parallelism each
rank exchanges its share of the tokens for a share of the heads.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import silu, softplus
from torch.utils.checkpoint import checkpoint

from slimerl.batching.chunks import (
    Ancestors,
    Chunks,
    Stretches,
    cut_into_chunks,
    cut_into_stretches,
    find_ancestors,
)
from slimerl.batching.tree import Tree
from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import Recurrent
from slimerl_megatron.device import fused, parameter, upload_tables
from slimerl_megatron.layers.chunk_tiles import CHUNK
from slimerl_megatron.layers.convolution import convolve
from slimerl_megatron.layers.delta_rule import delta_rule
from slimerl_megatron.layers.linear import (
    NormColumnLinear,
    RowLinear,
    build_linear,
    rms_norm,
    split_parameter,
)
from slimerl_megatron.layers.tree_attention import TreeParams


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """What a delta net or Mamba-2 must know of a micro-batch's forest."""

    ancestors: Ancestors[Tensor]
    order: Stretches[Tensor] | Chunks[Tensor]  # for the kernels, or for plain torch


def recurrence_over(tree: Tree, net: Recurrent, device: torch.device) -> Recurrence:
    """Return the tables of this forest, in the form that this device's recurrence takes."""
    cut = cut_into_stretches if device.type == "cuda" else cut_into_chunks
    return Recurrence(
        ancestors=upload_tables(find_ancestors(tree, net.kernel - 1), device),
        order=upload_tables(cut(tree, CHUNK), device),
    )


class GatedDeltaNet(torch.nn.Module):
    def __init__(self, config: TransformerConfig, model: Architecture, **unused: Any) -> None:
        super().__init__()
        assert model.delta_net
        self.net = model.delta_net
        self.eps = model.norm_eps
        # This TP rank's rows of the input projection: queries, keys, values, gates, strengths and decays.
        self.sizes = [size // config.tensor_model_parallel_size for size in self.net.sizes]
        self.in_proj = build_linear(NormColumnLinear, model.hidden, sum(self.net.sizes), config)
        self.conv_weight = split_parameter((sum(self.sizes[:3]), self.net.kernel), config)
        self.A_log = split_parameter((self.sizes[-1],), config)
        self.dt_bias = split_parameter((self.sizes[-1],), config)
        self.out_norm_weight = parameter((self.net.value_dim,), config.params_dtype)
        self.out_norm_weight.sum_gradients_across_tp_domain = True
        self.out_proj = build_linear(RowLinear, self.net.sizes[2], model.hidden, config)

    def forward(self, hidden_states: Tensor, *args: Any, packed_seq_params: TreeParams, **kwargs: Any) -> Any:
        split = packed_seq_params.split
        projected, _ = self.in_proj(hidden_states)
        query, key, value, gate, strength, decay = self._by_kind(projected.squeeze(1))
        inputs = split.to_heads([query, key, value, strength, decay])
        weights = [*self.conv_weight.split(self.sizes[:3]), self.A_log, self.dt_bias]
        own_weights = [weight.chunk(split.ranks)[split.rank] for weight in weights]
        # `_mix` runs again in the backward pass: its activations would more than double the layer's memory.
        output = checkpoint(
            self._mix,
            inputs,
            own_weights,
            packed_seq_params.recurrence,
            use_reentrant=False,
            preserve_rng_state=False,
        )
        output = split.to_nodes(output).reshape(len(gate), -1, self.net.value_dim)
        gated = _gated_norm(output, gate.reshape(output.shape), weight=self.out_norm_weight, eps=self.eps)
        return self.out_proj(gated.reshape(len(gated), 1, -1))

    def _by_kind(self, projected: Tensor) -> list[Tensor]:
        """Split the projection's output into queries, keys, values, gates, strengths and decays.

        If it is grouped, each key head's four wide parts lie together, and then each one's two narrow parts.
        """
        if not self.net.grouped:
            return list(projected.split(self.sizes, -1))
        key_heads = self.sizes[0] // self.net.key_dim
        per_head = [size // key_heads for size in self.sizes]
        wide, narrow = projected.split([sum(self.sizes[:4]), sum(self.sizes[4:])], -1)
        wide_parts = wide.unflatten(1, (key_heads, -1)).split(per_head[:4], -1)
        narrow_parts = narrow.unflatten(1, (key_heads, -1)).split(per_head[4:], -1)
        return [part.contiguous().flatten(1) for part in (*wide_parts, *narrow_parts)]

    def _mix(self, inputs: list[Tensor], weights: list[Tensor], recurrence: Recurrence) -> Tensor:
        """Convolve the queries, keys and values of this rank's heads, and apply the delta rule."""
        query, key, value, strength, decay = inputs
        query_kernel, key_kernel, value_kernel, log_rate, bias = weights
        ancestors = recurrence.ancestors
        key_dim = self.net.key_dim
        output = delta_rule(
            query=convolve(query, query_kernel, ancestors, head_dim=key_dim, length=key_dim**-0.5),
            key=convolve(key, key_kernel, ancestors, head_dim=key_dim, length=1.0),
            value=convolve(value, value_kernel, ancestors, head_dim=self.net.value_dim),
            strength=strength.float().sigmoid(),
            log_decay=-log_rate.float().exp() * softplus(decay.float() + bias),
            order=recurrence.order,
        )
        return output.flatten(1)


@fused
def _gated_norm(x: Tensor, gate: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    return (rms_norm(x.float(), weight, eps) * silu(gate.float())).to(x.dtype)
