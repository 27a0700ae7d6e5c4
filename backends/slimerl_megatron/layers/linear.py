"""Extends Megatron's parallel linear layers, fusing each with the norm or activation before them.

That norm or activation is computed again in the backward pass instead of being stored, and weight
gradients go straight into the fp32 buffer. Parameters have the names that Transformer Engine gives them.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import mappings
from megatron.core.tensor_parallel.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from torch import Tensor
from torch.nn.functional import linear, silu

from slimerl_megatron.device import add_product, fused, parameter
from slimerl_megatron.layers import backward_kernels
from slimerl_megatron.layers.fp8 import MULTIPLE, Fp8Products


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


@fused
def _norm(x: Tensor, *, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, weight, eps)


def _norm_backward(grad: Tensor, x: Tensor, *, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x and of the weight, and the norm's output, computed again."""
    if x.is_cuda:
        return backward_kernels.norm_backward(grad, x, weight, eps)
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = x * scale
    weighted = grad.float() * weight
    grad_x = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), (grad * unit).sum(0), (unit * weight).to(x.dtype)


def tanh_gelu(x: Tensor) -> Tensor:
    """The activation that takes SiLU's place in SwiGLU, wherever `gelu` is set."""
    return torch.nn.functional.gelu(x, approximate="tanh")


@fused
def _swiglu(x: Tensor, *, gelu: bool = False) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    active = tanh_gelu(gate) if gelu else silu(gate)
    return (active * up).to(x.dtype)


def swiglu_backward(grad: Tensor, x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    """Return the gradient of x, and SwiGLU's output, computed again."""
    if x.is_cuda:
        return backward_kernels.swiglu_backward(grad, x, gelu)
    gate, up = x.float().chunk(2, dim=-1)
    if gelu:
        active = tanh_gelu(gate)
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    else:
        sigmoid = gate.sigmoid()
        active = gate * sigmoid
        grad_gate = grad * up * (sigmoid + active * (1 - sigmoid))
    halves = [grad_gate, grad * active]
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1), (active * up).to(x.dtype)


def whole_parameter(shape: tuple[int, ...], config: TransformerConfig) -> Any:
    """Return a parameter that each TP rank holds whole. Sequence parallelism sums its gradients."""
    weight = parameter(shape, config.params_dtype)
    weight.sequence_parallel = config.sequence_parallel
    return weight


def split_parameter(shape: tuple[int, ...], config: TransformerConfig, axis: int = 0) -> Any:
    """Return this TP rank's part of a parameter that is split along `axis`. `shape` is the part's shape."""
    weight = parameter(shape, config.params_dtype)
    set_tensor_model_parallel_attributes(weight, True, axis, 1)
    return weight


def norm_scale(weight: Tensor, config: TransformerConfig) -> Tensor:
    """Return what a norm multiplies by: its weight, or 1 + its weight in some families."""
    return weight.float() + 1 if config.layernorm_zero_centered_gamma else weight


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__()
        self.weight = whole_parameter((hidden_size,), config)
        self.eps = eps
        self.config = config

    def forward(self, x: Tensor) -> Tensor:
        return _norm(x, weight=norm_scale(self.weight, self.config), eps=self.eps)


def post_norm(config: TransformerConfig, wanted: bool) -> torch.nn.Module:
    return RMSNorm(config, config.hidden_size, config.layernorm_epsilon) if wanted else torch.nn.Identity()


class NormColumnLinear(ColumnParallelLinear):
    """An RMS norm, followed by a linear layer whose outputs TP splits."""

    def __init__(self, input_size: int, output_size: int, **kwargs: Any) -> None:
        super().__init__(input_size, output_size, **kwargs)
        self.layer_norm_weight = whole_parameter((input_size,), self.config)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return _NormLinear.apply(x.flatten(0, 1), self.weight, self)[:, None], None

    def all_tokens(self, x: Tensor) -> Tensor:
        """Gather the other TP ranks' tokens, if sequence parallelism has divided them."""
        return for_split_heads(x, self.config) if self.sequence_parallel else x

    def norm_settings(self) -> dict[str, Any]:
        scale = norm_scale(self.layer_norm_weight, self.config)
        return {"weight": scale, "eps": self.config.layernorm_epsilon}


class _NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: NormColumnLinear) -> Tensor:
        ctx.save_for_backward(x)
        ctx.layer = layer
        ctx.products = _Products(layer)
        return ctx.products.output(layer.all_tokens(_norm(x, **layer.norm_settings())), layer.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (x,) = ctx.saved_tensors
        layer = ctx.layer
        grad_normed = _sum_over_ranks(ctx.products.input_gradient(grad), layer)
        grad_x, grad_scale, normed = _norm_backward(grad_normed, x, **layer.norm_settings())
        ctx.products.accumulate(grad, layer.all_tokens(normed))
        if layer.weight.requires_grad:
            layer.layer_norm_weight.main_grad += grad_scale
            if layer.bias is not None:
                layer.bias.main_grad += grad.sum(0, dtype=torch.float32)
        return grad_x, None, None


class ColumnLinear(ColumnParallelLinear):
    """A linear layer whose outputs TP splits."""

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        x = for_split_heads(x.flatten(0, 1), self.config)
        return _Linear.apply(x, self.weight, self, False)[:, None], None


class RowLinear(RowParallelLinear):
    """A linear layer whose inputs TP splits, after SwiGLU if that is asked for."""

    def forward(self, x: Tensor, swiglu: bool = False) -> tuple[Tensor, None]:
        output = _sum_over_ranks(_Linear.apply(x.flatten(0, 1), self.weight, self, swiglu)[:, None], self)
        if self.bias is not None:
            output = output + self.bias
        return output, None


class WholeLinear(torch.nn.Module):
    """A linear layer that TP does not split."""

    def __init__(self, input_size: int, output_size: int, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = whole_parameter((output_size, input_size), config)

    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x.flatten(0, 1), self.weight, self, False)[:, None]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Any, swiglu: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.products = _Products(layer)
        ctx.swiglu = swiglu
        ctx.gelu = swiglu and layer.config.activation_func is tanh_gelu
        return ctx.products.output(_swiglu(x, gelu=ctx.gelu) if swiglu else x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        (x,) = ctx.saved_tensors
        grad_x = ctx.products.input_gradient(grad)
        if ctx.swiglu:
            grad_x, x = swiglu_backward(grad_x, x, ctx.gelu)
        ctx.products.accumulate(grad, x)
        return grad_x, None, None, None


class SwigluMLP(MLP):
    def forward(self, hidden_states: Tensor, **unused: Any) -> tuple[Tensor, None]:
        gate_and_up, _ = self.linear_fc1(hidden_states)
        return self.linear_fc2(gate_and_up, swiglu=True)


class PostNormMLP(SwigluMLP):
    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self.post_norm = post_norm(config, wanted=True)

    def forward(self, hidden_states: Tensor, **unused: Any) -> tuple[Tensor, None]:
        output, _ = super().forward(hidden_states)
        return self.post_norm(output), None


def build_linear(kind: Any, inputs: int, outputs: int, config: TransformerConfig) -> Any:
    """Build one of this module's parallel layers, with no bias."""
    split = {"input_is_parallel": True} if kind is RowLinear else {"gather_output": False}
    return kind(inputs, outputs, config=config, init_method=None, bias=False, skip_bias_add=False, **split)


def for_split_heads(x: Tensor, config: TransformerConfig) -> Tensor:
    """Return all tokens on each TP rank, which will use them for its own heads or units."""
    if config.sequence_parallel:
        return mappings.gather_from_sequence_parallel_region(x)
    return mappings.copy_to_tensor_model_parallel_region(x)


class _Products:
    """The matrix products of one pass through a layer and back, with those of its LoRA adapter."""

    def __init__(self, layer: Any) -> None:
        self.weight = layer.weight
        self.adapter = getattr(layer, "adapter", None)
        self.fp8 = Fp8Products(layer.weight, layer.fp8) if hasattr(layer, "fp8") else None

    def output(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self.fp8.output(x, bias) if self.fp8 else linear(x, self.weight, bias)
        return self.adapter.add_output(output, x) if self.adapter and self.adapter.enabled else output

    def input_gradient(self, grad: Tensor) -> Tensor:
        grad_x = self.fp8.input_gradient(grad) if self.fp8 else grad @ self.weight
        return self.adapter.add_input_gradient(grad_x, grad) if self.adapter else grad_x

    def accumulate(self, grad: Tensor, x: Tensor) -> None:
        """Add to the weight's gradient, or to the adapter's if the weight is frozen."""
        if self.weight.requires_grad and self.fp8:
            self.fp8.accumulate(self.weight.main_grad, x)
        elif self.weight.requires_grad:
            add_product(self.weight.main_grad, grad.T, x)
        elif self.adapter:
            self.adapter.accumulate(grad, x)


def use_fp8(network: Any, kind: str) -> None:
    """Turn FP8 on in each parallel layer whose sizes the tensor cores take."""
    for layer in network.modules():
        parallel = isinstance(layer, NormColumnLinear | ColumnLinear | RowLinear)
        if parallel and all(size % MULTIPLE == 0 for size in layer.weight.shape):
            layer.fp8 = kind


def _sum_over_ranks(x: Tensor, layer: Any) -> Tensor:
    if layer.sequence_parallel:
        return mappings.reduce_scatter_to_sequence_parallel_region(x, group=layer.tp_group)
    if layer.tp_group.size() > 1:
        return mappings.reduce_from_tensor_model_parallel_region(x, group=layer.tp_group)
    return x
