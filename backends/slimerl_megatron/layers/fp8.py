"""A linear layer's three matrix products in FP8, each tensor scaled by its own largest magnitude.

The tensor cores want both factors contiguous along the axis that is summed, so a cast may also transpose.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GRADIENTS = {"e4m3": E4M3, "hybrid": E5M2}  # by --fp8-format
MULTIPLE = 16  # of each size
TILE = 128


class Fp8Products:
    """Of one forward pass and its backward pass, between which only two scales are kept."""

    def __init__(self, weight: Tensor, kind: str) -> None:
        self.weight, self.of_gradients = weight, GRADIENTS[kind]

    def output(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self.x_scale, self.weight_scale = _scale(x, E4M3), _scale(self.weight, E4M3)
        factors = cast(x, self.x_scale, E4M3)[0], cast(self.weight, self.weight_scale, E4M3)[0].T
        return torch._scaled_mm(*factors, self.x_scale, self.weight_scale, bias, out_dtype=x.dtype)

    def input_gradient(self, grad: Tensor) -> Tensor:
        self.grad_scale = _scale(grad, self.of_gradients)
        rows, self.grad_columns = cast(
            grad, self.grad_scale, self.of_gradients, True, self.weight.requires_grad
        )
        weight = cast(self.weight, self.weight_scale, E4M3, False, True)[1]
        return torch._scaled_mm(rows, weight.T, self.grad_scale, self.weight_scale, out_dtype=grad.dtype)

    def accumulate(self, total: Tensor, x: Tensor) -> None:
        """After `input_gradient`, which has cast the gradient."""
        factors = self.grad_columns, cast(x, self.x_scale, E4M3, False, True)[1].T
        del self.grad_columns
        total += torch._scaled_mm(*factors, self.grad_scale, self.x_scale, out_dtype=x.dtype)


def _scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What one unit of the cast tensor stands for."""
    largest = torch.linalg.vector_norm(x, math.inf, dtype=torch.float32)
    return largest.div_(torch.finfo(dtype).max).clamp_(min=2**-100)


def cast(
    x: Tensor, scale: Tensor, dtype: torch.dtype, plain: bool = True, transposed: bool = False
) -> tuple[Tensor, Tensor]:
    """x and its transpose, each contiguous. One that is not asked for is empty."""
    (height, width), limit = x.shape, torch.finfo(dtype).max
    rows, columns = (
        x.new_empty(height * plain, width, dtype=dtype),
        x.new_empty(width * transposed, height, dtype=dtype),
    )
    if x.is_cuda:
        grid = triton.cdiv(width, TILE), triton.cdiv(height, TILE)
        _cast[grid](
            x.contiguous(), scale, rows, columns, height, width, limit, plain, transposed, TILE, num_warps=8
        )
    else:
        whole = (x * (1 / scale)).clamp(-limit, limit)
        rows.copy_(whole[: len(rows)])
        columns.copy_(whole.T[: len(columns)])
    return rows, columns


@triton.jit
def _cast(
    x: tl.tensor, scale: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor,
    limit: tl.constexpr, plain: tl.constexpr, transposed: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(1).to(tl.int64) * tile + tl.arange(0, tile))[:, None]
    column = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile))[None, :]
    inside = (row < height) & (column < width)
    scaled = tl.load(x + row * width + column, inside).to(tl.float32) * (1 / tl.load(scale))
    narrow = tl.clamp(scaled, -limit, limit, tl.PropagateNan.ALL).to(rows.dtype.element_ty)
    if plain:
        tl.store(rows + row * width + column, narrow, inside)
    if transposed:
        tl.store(columns + column * height + row, narrow, inside)
