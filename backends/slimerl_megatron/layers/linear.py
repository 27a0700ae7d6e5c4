"""Megatron's parallel linear layers, fused with the norm or activation before them.

The cheap function's output is computed again in the backward pass instead of being stored, and weight
gradients go straight into the fp32 buffer. Parameters have the names that Transformer Engine gives them.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import mappings
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from torch import Tensor
from torch.nn.functional import linear, silu

from slimerl_megatron.device import add_product, fused, parameter


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


@fused
def _norm(x: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, weight, eps)


@fused
def _norm_backward(grad: Tensor, x: Tensor, *, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x and of the weight, and the output."""
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, weighted = x * scale, grad.float() * weight
    grad_x = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), (grad * unit).sum(0), (unit * weight).to(x.dtype)


@fused
def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (silu(gate) * up).to(x.dtype)


@fused
def _swiglu_backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of x, and the output."""
    gate, up = x.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    active = gate * sigmoid
    halves = [grad * up * (sigmoid + active * (1 - sigmoid)), grad * active]
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1), (active * up).to(x.dtype)


def norm_weight(size: int, config: TransformerConfig) -> torch.nn.Parameter:
    weight = parameter((size,), config.params_dtype)
    weight.sequence_parallel = config.sequence_parallel
    return weight


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__()
        self.weight, self.eps = norm_weight(hidden_size, config), eps

    def forward(self, x: Tensor) -> Tensor:
        return _norm(x, weight=self.weight, eps=self.eps)


class NormColumnLinear(ColumnParallelLinear):
    def __init__(self, input_size: int, output_size: int, **kwargs: Any) -> None:
        super().__init__(input_size, output_size, **kwargs)
        self.layer_norm_weight = norm_weight(input_size, self.config)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return _NormLinear.apply(x.flatten(0, 1), self.weight, self)[:, None], None

    def all_tokens(self, x: Tensor) -> Tensor:
        if self.sequence_parallel:
            return mappings.gather_from_sequence_parallel_region(x, group=self.tp_group)
        return x


class _NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: NormColumnLinear) -> Tensor:
        ctx.save_for_backward(x)
        ctx.layer = layer
        normed = _norm(x, weight=layer.layer_norm_weight, eps=layer.config.layernorm_epsilon)
        return linear(layer.all_tokens(normed), weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (x,), layer = ctx.saved_tensors, ctx.layer
        grad_normed, eps = _sum_over_ranks(grad @ layer.weight, layer), layer.config.layernorm_epsilon
        grad_x, grad_scale, normed = _norm_backward(grad_normed, x, weight=layer.layer_norm_weight, eps=eps)
        layer.layer_norm_weight.main_grad += grad_scale
        add_product(layer.weight.main_grad, grad.T, layer.all_tokens(normed))
        if layer.bias is not None:
            layer.bias.main_grad += grad.sum(0, dtype=torch.float32)
        return grad_x, None, None


class RowLinear(RowParallelLinear):
    def forward(self, x: Tensor, swiglu: bool = False) -> tuple[Tensor, None]:
        return _sum_over_ranks(_Linear.apply(x.flatten(0, 1), self.weight, swiglu)[:, None], self), None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, swiglu: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.swiglu = weight, swiglu
        return linear(_swiglu(x) if swiglu else x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (x,), grad_x = ctx.saved_tensors, grad @ ctx.weight
        if ctx.swiglu:
            grad_x, x = _swiglu_backward(grad_x, x)
        add_product(ctx.weight.main_grad, grad.T, x)
        return grad_x, None, None


class SwigluMLP(MLP):
    def forward(self, hidden_states: Tensor, **unused: Any) -> tuple[Tensor, None]:
        return self.linear_fc2(self.linear_fc1(hidden_states)[0], swiglu=True)


def _sum_over_ranks(x: Tensor, layer: Any) -> Tensor:
    if layer.sequence_parallel:
        return mappings.reduce_scatter_to_sequence_parallel_region(x, group=layer.tp_group)
    if layer.tp_group.size() > 1:
        return mappings.reduce_from_tensor_model_parallel_region(x, group=layer.tp_group)
    return x
