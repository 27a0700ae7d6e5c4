"""Computes a Mamba-2 layer over prefix trees: a shared prefix hands its state to its children.

Each head keeps a matrix S. A token decays S, adds its value under its key, and reads S with its query.
Under context parallelism the ranks exchange tokens for heads, as in a delta net.
"""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import silu, softplus
from torch.utils.checkpoint import checkpoint

from slimerl.config.architecture import Architecture
from slimerl_megatron.device import fused
from slimerl_megatron.layers.convolution import convolve
from slimerl_megatron.layers.delta_net import Recurrence
from slimerl_megatron.layers.linear import (
    NormColumnLinear,
    RowLinear,
    build_linear,
    rms_norm,
    split_parameter,
)
from slimerl_megatron.layers.mamba_scan import scan
from slimerl_megatron.layers.tree_attention import TreeParams


class MambaMixer(torch.nn.Module):
    def __init__(self, config: TransformerConfig, model: Architecture, **unused: Any) -> None:
        super().__init__()
        assert model.mamba
        self.mamba = model.mamba
        self.eps = model.norm_eps
        # This TP rank's rows of the input projection: gates, values, keys, queries and time steps.
        self.sizes = [size // config.tensor_model_parallel_size for size in self.mamba.sizes]
        gates, *convolved, heads = self.sizes
        self.in_proj = build_linear(NormColumnLinear, model.hidden, sum(self.mamba.sizes), config)
        self.conv_weight = split_parameter((sum(convolved), self.mamba.kernel), config)
        self.conv_bias = split_parameter((sum(convolved),), config)
        self.A_log = split_parameter((heads,), config)
        self.dt_bias = split_parameter((heads,), config)
        self.D = split_parameter((heads,), config)
        self.out_norm_weight = split_parameter((gates,), config)
        self.out_proj = build_linear(RowLinear, self.mamba.values, model.hidden, config)

    def forward(self, hidden_states: Tensor, *args: Any, packed_seq_params: TreeParams, **kwargs: Any) -> Any:
        split = packed_seq_params.split
        projected, _ = self.in_proj(hidden_states)
        gate, *inputs = projected.squeeze(1).split(self.sizes, -1)
        convolved = self.sizes[1:4]
        weights = [*self.conv_weight.split(convolved), *self.conv_bias.split(convolved)]
        weights += [self.A_log, self.dt_bias, self.D]
        own_weights = [weight.chunk(split.ranks)[split.rank] for weight in weights]
        # `_mix` runs again in the backward pass: its activations would more than double the layer's memory.
        output = checkpoint(
            self._mix,
            split.to_heads(inputs),
            own_weights,
            packed_seq_params.recurrence,
            use_reentrant=False,
            preserve_rng_state=False,
        )
        by_group = split.to_nodes(output).reshape(len(gate), -1, self.mamba.values // self.mamba.key_heads)
        normed = _gated_norm(
            by_group, gate.reshape(by_group.shape), weight=self.out_norm_weight, eps=self.eps
        )
        return self.out_proj(normed.reshape(len(normed), 1, -1))

    def _mix(self, inputs: list[Tensor], weights: list[Tensor], recurrence: Recurrence) -> Tensor:
        """Convolve the values, keys and queries of this rank's heads, and scan them."""
        value, key, query, time = inputs
        value_kernel, key_kernel, query_kernel, value_bias, key_bias, query_bias = weights[:6]
        log_rate, time_bias, skip = weights[6:]
        ancestors = recurrence.ancestors
        step = softplus(time.float() + time_bias)  # as in SGLang, it has no lower limit
        output = scan(
            query=convolve(query, query_kernel, ancestors, head_dim=self.mamba.key_dim, bias=query_bias),
            key=convolve(key, key_kernel, ancestors, head_dim=self.mamba.key_dim, bias=key_bias),
            value=convolve(value, value_kernel, ancestors, head_dim=self.mamba.value_dim, bias=value_bias),
            step=step,
            log_decay=-log_rate.float().exp() * step,
            skip=skip.float(),
            order=recurrence.order,
        )
        return output.flatten(1)


@fused
def _gated_norm(x: Tensor, gate: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    """Gate x, which is [tokens, groups, size], and then norm each group."""
    return rms_norm(x.float() * silu(gate.float()), weight.view(x.shape[1:]), eps).to(x.dtype)
