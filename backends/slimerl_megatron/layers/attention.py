"""Grouped-query attention, with what some families add to it: norms, an output gate and sinks."""

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from slimerl.config.architecture import Architecture, LayerSpec
from slimerl_megatron.device import fused
from slimerl_megatron.layers.backward_kernels import heads_backward
from slimerl_megatron.layers.linear import norm_scale, post_norm, rms_norm, split_parameter
from slimerl_megatron.layers.rope import rotate
from slimerl_megatron.layers.tree_attention import TreeParams


class Attention(SelfAttention):
    def __init__(self, *args: Any, model: Architecture, spec: LayerSpec, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.architecture, self.window = model, spec.window
        self.post_norm = post_norm(self.config, model.post_norms)
        self.sinks = (
            split_parameter((self.num_attention_heads_per_partition,), self.config) if model.sinks else None
        )

    def forward(self, hidden_states: Tensor, *args: Any, packed_seq_params: TreeParams, **kwargs: Any) -> Any:
        tree, model = packed_seq_params, self.architecture
        mixed, _ = self.linear_qkv(hidden_states)
        mixed = mixed.view(len(mixed), self.num_query_groups_per_partition, -1, model.head_dim)
        layers = (self.q_layernorm, self.k_layernorm) if model.qk_norm else ()
        norms = tuple(norm_scale(each.weight, self.config) for each in layers)
        gated, interleaved = model.output_gate, model.rope_interleaved
        usual = not (gated or interleaved) and model.rotary_dim == model.head_dim in (64, 128, 256)
        if mixed.is_cuda and norms and usual:
            query, key, value = NormedHeads.apply(mixed, *tree.rope, model.norm_eps, *norms)
        else:
            query, key, value = _split_heads(
                mixed, *tree.rope, norms=norms, eps=model.norm_eps, gated=gated, interleaved=interleaved
            )
        attend = tree.attend[self.window]
        context = attend(query, tree.split.gather(key), tree.split.gather(value), sinks=self.sinks)
        if model.output_gate:
            context = _gate(context, mixed)
        output, bias = self.linear_proj(context.reshape(len(context), 1, -1))
        return self.post_norm(output), bias


class NormedHeads(torch.autograd.Function):
    """`_split_heads` as Qwen3 has it, with a faster backward pass."""

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, cos: Tensor, sin: Tensor, eps: float, *norms: Tensor) -> Any:
        ctx.save_for_backward(mixed, cos, sin, torch.stack(norms))
        ctx.eps = eps
        return _split_heads(mixed, cos, sin, norms=norms, eps=eps, gated=False, interleaved=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        mixed, cos, sin, weights = ctx.saved_tensors
        grad_mixed, grad_weights = heads_backward(grads, mixed, cos, sin, weights, ctx.eps)
        return grad_mixed, None, None, None, *grad_weights.to(weights.dtype)


@fused
def _split_heads(
    mixed: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    norms: tuple[Tensor, ...],
    eps: float,
    gated: bool,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A group holds its queries, each before its gate if there are gates, and then its key and value."""
    query, key, value = mixed[:, :, : -2 : 1 + gated].float(), mixed[:, :, -2].float(), mixed[:, :, -1]
    if norms:
        query, key = rms_norm(query, norms[0], eps), rms_norm(key, norms[1], eps)
    query, key = rotate(query, cos, sin, interleaved), rotate(key, cos, sin, interleaved)
    return query.to(mixed.dtype).flatten(1, 2), key.to(mixed.dtype), value.contiguous()


@fused
def _gate(context: Tensor, mixed: Tensor) -> Tensor:
    return (context * mixed[:, :, 1:-2:2].flatten(1, 2).float().sigmoid()).to(context.dtype)
