"""Computes grouped-query attention, with what some families add: norms, an output gate and sinks."""

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import LayerSpec
from slimerl_megatron.device import fused
from slimerl_megatron.layers.backward_kernels import heads_backward
from slimerl_megatron.layers.linear import norm_scale, post_norm, rms_norm, split_parameter
from slimerl_megatron.layers.rope import rotate
from slimerl_megatron.layers.tree_attention import TreeParams

KERNEL_HEAD_DIMS = (64, 128, 256)  # the head sizes that heads_backward supports


class Attention(SelfAttention):
    def __init__(self, *args: Any, model: Architecture, spec: LayerSpec, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.architecture = model
        self.window = spec.window
        self.post_norm = post_norm(self.config, model.post_norms)
        self.sinks = None
        if model.sinks:
            self.sinks = split_parameter((self.num_attention_heads_per_partition,), self.config)

    def forward(self, hidden_states: Tensor, *args: Any, packed_seq_params: TreeParams, **kwargs: Any) -> Any:
        tree = packed_seq_params
        model = self.architecture
        mixed, _ = self.linear_qkv(hidden_states)
        mixed = mixed.view(len(mixed), self.num_query_groups_per_partition, -1, model.head_dim)
        query, key, value = self._query_key_value(mixed, *tree.rope_of(self.window))
        attend = tree.attend[self.window]
        context = attend(query, tree.split.gather(key), tree.split.gather(value), sinks=self.sinks)
        if model.output_gate:
            context = _gate(context, mixed)
        output, bias = self.linear_proj(context.reshape(len(context), 1, -1))
        return self.post_norm(output), bias

    def _query_key_value(self, mixed: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split the projection's output, and norm and rotate the queries and keys."""
        model = self.architecture
        norms = self._head_norms() if model.qk_norm else ()
        if mixed.is_cuda and _suits_normed_heads(model):
            return NormedHeads.apply(mixed, cos, sin, model.norm_eps, *norms)
        return _split_heads(
            mixed,
            cos,
            sin,
            norms=norms,
            eps=model.norm_eps,
            gated=model.output_gate,
            interleaved=model.rope_interleaved,
        )

    def _head_norms(self) -> tuple[Tensor, Tensor]:
        """Return what the query and key norms multiply by. The first carries a family's own logit scale."""
        query = norm_scale(self.q_layernorm.weight, self.config)
        key = norm_scale(self.k_layernorm.weight, self.config)
        if self.architecture.attention_scale:
            return query.float() * self.architecture.query_scale, key.float()
        return query, key


def _suits_normed_heads(model: Architecture) -> bool:
    """Tell whether the heads are normed, have no gate, and are rotated whole and by halves."""
    plain_rope = model.rotary_dim == model.head_dim and not model.rope_interleaved
    return model.qk_norm and plain_rope and not model.output_gate and model.head_dim in KERNEL_HEAD_DIMS


class NormedHeads(torch.autograd.Function):
    """Computes what `_split_heads` does, with a backward pass of one kernel."""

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
    """Return the queries, keys and values in `mixed`, which is [tokens, groups, slots, head_dim].

    A group's slots hold its queries, then its key, then its value. In a gated model, each query is followed
    by its gate.
    """
    query_step = 2 if gated else 1
    query = mixed[:, :, :-2:query_step].float()
    key = mixed[:, :, -2].float()
    value = mixed[:, :, -1]
    if norms:
        query = rms_norm(query, norms[0], eps)
        key = rms_norm(key, norms[1], eps)
    query = rotate(query, cos, sin, interleaved)
    key = rotate(key, cos, sin, interleaved)
    return query.to(mixed.dtype).flatten(1, 2), key.to(mixed.dtype), value.contiguous()


@fused
def _gate(context: Tensor, mixed: Tensor) -> Tensor:
    gates = mixed[:, :, 1:-2:2].flatten(1, 2)
    return (context * gates.float().sigmoid()).to(context.dtype)
