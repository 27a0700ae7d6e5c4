"""Computes the activation of an MLP that has no gate.

Its gradient follows from its output, which the next linear layer keeps anyway. So its input is not kept.
"""

from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from slimerl_megatron.device import fused

TINY = torch.finfo(torch.float32).tiny


class SquaredRelu(torch.autograd.Function):
    """Returns relu(x) ** 2. If `probs` is given, x is [rows, units], and each row is weighted by it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probs: Tensor | None) -> Tensor:
        output = _squared(x) if probs is None else _weighted(x, probs)
        ctx.save_for_backward(output, probs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        output, probs = ctx.saved_tensors
        if probs is None:
            return _squared_backward(grad, output), None
        return _weighted_backward(grad, output, probs)


@fused
def _squared(x: Tensor) -> Tensor:
    return x.float().relu().square().to(x.dtype)


@fused
def _squared_backward(grad: Tensor, output: Tensor) -> Tensor:
    return (2 * output.float().sqrt() * grad).to(grad.dtype)


@fused
def _weighted(x: Tensor, probs: Tensor) -> Tensor:
    return (x.float().relu().square() * probs[:, None]).to(x.dtype)


@fused
def _weighted_backward(grad: Tensor, output: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    grad_x = 2 * (output.float() * probs[:, None]).sqrt() * grad
    # A weight of 0 loses its gradient here, but the router's sigmoid would pass none of that on.
    grad_probs = (output.float() * grad).sum(-1) / probs.clamp(min=TINY)
    return grad_x.to(grad.dtype), grad_probs


class UngatedMLP(MLP):
    def forward(self, hidden_states: Tensor, **unused: Any) -> tuple[Tensor, None]:
        up, _ = self.linear_fc1(hidden_states)
        return self.linear_fc2(SquaredRelu.apply(up, None))
