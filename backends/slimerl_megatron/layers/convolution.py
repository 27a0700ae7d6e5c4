"""Convolves each node of a forest with its nearest ancestors, which need not be its neighbours."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad, silu

from slimerl.batching.chunks import Ancestors

ROWS = 8  # the number of nodes that one program takes
WARPS = 1  # so that no sum crosses warps
EPS = 1e-6  # added to a head's squared length before the square root


def convolve(
    x: Tensor,
    kernel: Tensor,
    ancestors: Ancestors[Tensor],
    *,
    head_dim: int,
    length: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Convolve x, [nodes, width], with a kernel of [width, taps], add any bias, and apply SiLU.

    Return [nodes, heads, head_dim]. If `length` is given, each head is scaled to that length.
    """
    if x.is_cuda:
        return FusedConvolution.apply(x, kernel, ancestors, head_dim, length, bias)
    return plain_convolution(x, kernel, ancestors, head_dim, length, bias)


def plain_convolution(
    x: Tensor,
    kernel: Tensor,
    ancestors: Ancestors[Tensor],
    head_dim: int,
    length: float | None,
    bias: Tensor | None = None,
) -> Tensor:
    padded = pad(x.float(), (0, 0, 0, 1))  # a row of zeros stands for a missing ancestor
    mixed = x.float() * kernel[:, -1]
    for tap in range(ancestors.nodes.shape[1]):
        mixed = mixed + padded.index_select(0, ancestors.nodes[:, tap]) * kernel[:, tap]
    if bias is not None:
        mixed = mixed + bias
    heads = silu(mixed).unflatten(1, (-1, head_dim))
    if length is not None:
        heads = heads * (length * (heads.square().sum(-1, keepdim=True) + EPS).rsqrt())
    return heads.to(x.dtype)


class FusedConvolution(torch.autograd.Function):
    """Computes what `plain_convolution` does. x may be some columns of a wider tensor."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        kernel: Tensor,
        ancestors: Ancestors[Tensor],
        head_dim: int,
        length: float | None,
        bias: Tensor | None = None,
    ) -> Tensor:
        nodes, width = x.shape
        weights = kernel.T.contiguous() if bias is None else torch.cat([kernel.T, bias[None]]).contiguous()
        ctx.save_for_backward(x, weights)
        ctx.ancestors = ancestors
        ctx.grid = (triton.cdiv(nodes, ROWS), width // head_dim)
        ctx.sizes = {
            "nodes": nodes,
            "taps": kernel.shape[1],
            "width": width,
            "dim": head_dim,
            "block": triton.next_power_of_2(head_dim),
            "height": ROWS,
            "num_warps": WARPS,
        }
        ctx.settings = {"stride": x.stride(0), "length": length, "eps": EPS, "has_bias": bias is not None}
        output = x.new_empty(nodes, width // head_dim, head_dim)
        _forward[ctx.grid](
            x=x, weights=weights, ancestors=ancestors.nodes, output=output, **ctx.sizes, **ctx.settings
        )
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weights = ctx.saved_tensors
        grad_mixed = x.new_empty(x.shape)
        sums = x.new_empty(ctx.grid[0], *weights.shape, dtype=torch.float32)
        _back_through_activation[ctx.grid](
            grad=grad.contiguous(),
            x=x,
            weights=weights,
            ancestors=ctx.ancestors.nodes,
            grad_mixed=grad_mixed,
            sums=sums,
            **ctx.sizes,
            **ctx.settings,
        )
        grad_x = torch.empty_like(grad_mixed)
        _back_to_ancestors[ctx.grid](
            grad_mixed=grad_mixed,
            weights=weights,
            ancestors=ctx.ancestors.nodes,
            jumps=ctx.ancestors.jumps,
            first_jumps=ctx.ancestors.first_jumps,
            grad_x=grad_x,
            **ctx.sizes,
        )
        grad_weights = sums.sum(0).to(weights.dtype)
        grad_bias = grad_weights[-1] if ctx.settings["has_bias"] else None
        return grad_x, grad_weights[: ctx.sizes["taps"]].T, None, None, None, grad_bias


@triton.jit
def _tile(dim: tl.constexpr, block: tl.constexpr, height: tl.constexpr) -> Any:
    """Return this program's nodes, the columns of its head, and which of those columns exist."""
    rows = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    at = tl.arange(0, block)[None, :]
    return rows, tl.program_id(1) * dim + at, at < dim


@triton.jit
def _read(
    x: tl.tensor,  # [1, block]: pointers to a head of the first node
    inside: tl.tensor,
    ancestors: tl.tensor,
    rows: tl.tensor,
    nodes: tl.tensor,
    tap: tl.constexpr,
    taps: tl.constexpr,
    stride: tl.constexpr,
) -> tl.tensor:
    """Return what one tap reads for each node. The last tap reads the node itself."""
    source = rows
    if tap < taps - 1:
        source = tl.load(ancestors + rows * (taps - 1) + tap, rows < nodes, nodes)
    return tl.load(x + source * stride, (source < nodes) & inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["nodes"])
def _forward(
    x: tl.tensor,
    weights: tl.tensor,  # [taps, width], and then a row for any bias
    ancestors: tl.tensor,
    output: tl.tensor,
    nodes: tl.tensor,
    length: tl.tensor,
    eps: tl.constexpr,
    has_bias: tl.constexpr,
    stride: tl.constexpr,
    taps: tl.constexpr,
    width: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    height: tl.constexpr,
) -> None:
    rows, columns, inside = _tile(dim, block, height)
    mixed = tl.zeros([height, block], tl.float32)
    for tap in tl.static_range(taps):
        weight = tl.load(weights + tap * width + columns, inside, 0.0).to(tl.float32)
        mixed += weight * _read(x + columns, inside, ancestors, rows, nodes, tap, taps, stride)
    if has_bias:
        mixed += tl.load(weights + taps * width + columns, inside, 0.0).to(tl.float32)
    active = mixed * tl.sigmoid(mixed)
    if length is not None:
        active *= length * tl.rsqrt(tl.sum(active * active, 1, True) + eps)
    tl.store(output + rows * width + columns, active, (rows < nodes) & inside)


@triton.jit(do_not_specialize=["nodes"])
def _back_through_activation(
    grad: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    ancestors: tl.tensor,
    grad_mixed: tl.tensor,
    sums: tl.tensor,  # each program's share of the gradient of `weights`
    nodes: tl.tensor,
    length: tl.tensor,
    eps: tl.constexpr,
    has_bias: tl.constexpr,
    stride: tl.constexpr,
    taps: tl.constexpr,
    width: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """Convolve again, and store the gradients of the convolution's output and of its weights."""
    rows, columns, inside = _tile(dim, block, height)
    mixed = tl.zeros([height, block], tl.float32)
    for tap in tl.static_range(taps):
        weight = tl.load(weights + tap * width + columns, inside, 0.0).to(tl.float32)
        mixed += weight * _read(x + columns, inside, ancestors, rows, nodes, tap, taps, stride)
    if has_bias:
        mixed += tl.load(weights + taps * width + columns, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(mixed)
    active = mixed * sigmoid

    upstream = tl.load(grad + rows * width + columns, (rows < nodes) & inside, 0.0).to(tl.float32)
    if length is not None:
        scale = tl.rsqrt(tl.sum(active * active, 1, True) + eps)
        unit = active * scale
        upstream = length * scale * (upstream - unit * tl.sum(upstream * unit, 1, True))
    upstream *= sigmoid + active * (1 - sigmoid)

    sums += tl.program_id(0).to(tl.int64) * (taps + 1 if has_bias else taps) * width + columns
    if has_bias:
        tl.store(sums + taps * width, tl.sum(upstream, 0, True), inside)
    for tap in tl.static_range(taps):
        read = _read(x + columns, inside, ancestors, rows, nodes, tap, taps, stride)
        tl.store(sums + tap * width, tl.sum(upstream * read, 0, True), inside)
    tl.store(grad_mixed + rows * width + columns, upstream, (rows < nodes) & inside)


@triton.jit(do_not_specialize=["nodes"])
def _back_to_ancestors(
    grad_mixed: tl.tensor,
    weights: tl.tensor,
    ancestors: tl.tensor,
    jumps: tl.tensor,
    first_jumps: tl.tensor,
    grad_x: tl.tensor,
    nodes: tl.tensor,
    taps: tl.constexpr,
    width: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """Sum each node's gradient over the nodes that read it.

    No two programs add to the same place, so the order of the sum is fixed.
    """
    rows, columns, inside = _tile(dim, block, height)
    depth: tl.constexpr = taps - 1
    total = tl.zeros([height, block], tl.float32)
    for tap in tl.static_range(taps):
        readers = rows + (depth - tap)
        reads = readers < nodes
        if tap < depth:
            reads = tl.load(ancestors + readers * depth + tap, reads, -1) == rows
        weight = tl.load(weights + tap * width + columns, inside, 0.0).to(tl.float32)
        total += weight * tl.load(grad_mixed + readers * width + columns, reads & inside, 0.0).to(tl.float32)

    first = tl.program_id(0) * height
    for jump in range(tl.load(first_jumps + first), tl.load(first_jumps + tl.minimum(first + height, nodes))):
        place = tl.load(jumps + jump)
        its_weight = tl.load(weights + place % depth * width + columns, inside, 0.0).to(tl.float32)
        its_grad = tl.load(grad_mixed + place // depth * width + columns, inside, 0.0).to(tl.float32)
        total += tl.where(rows == tl.load(ancestors + place), its_weight * its_grad, 0.0)
    tl.store(grad_x + rows * width + columns, total, (rows < nodes) & inside)
