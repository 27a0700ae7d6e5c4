"""Holds backward passes that read their inputs once, where torch's compiler would make two kernels."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
NORM_PROGRAMS = 1024  # each program sums the weight's gradient over its own rows, in a fixed order
# GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x ** 3).
GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(0.044715 * GELU_LINEAR.value)


def swiglu_backward(grad: Tensor, x: Tensor, gelu: bool = False) -> tuple[Tensor, Tensor]:
    """Return the gradient of x, which is [rows, 2 x width], and SwiGLU's output, computed again."""
    rows, width = grad.shape
    grad = grad.contiguous()
    x = x.contiguous()
    grad_x = torch.empty_like(x)
    output = torch.empty_like(grad)
    programs = rows * triton.cdiv(width, BLOCK)
    _swiglu[(programs,)](grad=grad, x=x, grad_x=grad_x, output=output, width=width, block=BLOCK, gelu=gelu)
    return grad_x, output


def norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x and of the weight, and the RMS norm's output, computed again."""
    rows, width = grad.shape
    grad = grad.contiguous()
    x = x.contiguous()
    grad_x = torch.empty_like(x)
    output = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    programs = min(rows, NORM_PROGRAMS)
    sums = x.new_empty(programs, width, dtype=torch.float32)
    _norm[(programs,)](
        grad=grad,
        x=x,
        weight=weight,
        grad_x=grad_x,
        sums=sums,
        output=output,
        rows=rows,
        eps=eps,
        width=width,
        block=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return grad_x, sums.sum(0), output


def heads_backward(
    grads: Sequence[Tensor], x: Tensor, cos: Tensor, sin: Tensor, weights: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and of the two norms' weights, through RoPE and the norms.

    `grads` holds the gradients of the queries, keys and values. x is [rows, groups, slots, head_dim].
    """
    grad_q, grad_k, grad_v = grads
    rows, groups, slots, dim = x.shape
    programs = min(rows, 4 * NORM_PROGRAMS // groups)
    height = triton.next_power_of_2(slots)
    grad_x = torch.empty_like(x)
    sums = x.new_empty(programs * groups, 2, dim, dtype=torch.float32)
    _heads[groups, programs](
        grad_q=grad_q.contiguous(),
        grad_k=grad_k.contiguous(),
        grad_v=grad_v.contiguous(),
        x=x.contiguous(),
        cos=cos.contiguous(),
        sin=sin.contiguous(),
        weights=weights.contiguous(),
        grad_x=grad_x,
        sums=sums,
        rows=rows,
        eps=eps,
        per_kv=slots - 2,
        dim=dim,
        height=height,
        num_warps=min(max(height * dim // 512, 1), 8),
    )
    return grad_x, sums.sum(0)


@triton.jit
def gate_and_slope(gate: tl.tensor, gelu: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return SiLU or GELU of the gate, and its derivative."""
    if gelu:
        sigmoid = tl.sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate * gate))
        active = gate * sigmoid
        slope = sigmoid + active * (1 - sigmoid) * (GELU_LINEAR + 3 * GELU_CUBIC * gate * gate)
    else:
        sigmoid = tl.sigmoid(gate)
        active = gate * sigmoid
        slope = sigmoid + active * (1 - sigmoid)
    return active, slope


@triton.jit
def _swiglu(
    grad: tl.tensor,
    x: tl.tensor,
    grad_x: tl.tensor,
    output: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    gelu: tl.constexpr,
) -> None:
    """A program takes one block of one row. A row of x holds its gates, and then its ups."""
    blocks = tl.cdiv(width, block)
    row = (tl.program_id(0) // blocks).to(tl.int64) * width
    at = tl.program_id(0) % blocks * block + tl.arange(0, block)
    inside = at < width
    gates = 2 * row + at
    ups = 2 * row + width + at
    gate = tl.load(x + gates, inside).to(tl.float32)
    up = tl.load(x + ups, inside).to(tl.float32)
    upstream = tl.load(grad + row + at, inside).to(tl.float32)
    active, slope = gate_and_slope(gate, gelu)
    tl.store(grad_x + gates, upstream * up * slope, inside)
    tl.store(grad_x + ups, upstream * active, inside)
    tl.store(output + row + at, active * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,  # [programs, width]: each program's share of the weight's gradient
    output: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The programs take the rows in turn."""
    at = tl.arange(0, block)
    inside = at < width
    total = tl.zeros([block], tl.float32)
    weights = tl.load(weight + at, inside, 0.0).to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        here = tl.cast(row, tl.int64) * width + at
        values = tl.load(x + here, inside, 0.0).to(tl.float32)
        upstream = tl.load(grad + here, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values) / width + eps)
        unit = values * scale
        weighted = upstream * weights
        tl.store(grad_x + here, scale * (weighted - unit * (tl.sum(weighted * unit) / width)), inside)
        tl.store(output + here, unit * weights, inside)
        total += upstream * unit
    tl.store(sums + tl.program_id(0) * width + at, total, inside)


@triton.jit(do_not_specialize=["rows"])
def _heads(
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weights: tl.tensor,  # [2, dim]: the weights of the query norm and of the key norm
    grad_x: tl.tensor,
    sums: tl.tensor,  # [programs, 2, dim]: each program's share of the weights' gradients
    rows: tl.tensor,
    eps: tl.tensor,
    per_kv: tl.constexpr,  # query heads in a group
    dim: tl.constexpr,
    height: tl.constexpr,  # a group's slots, rounded up to a power of two
) -> None:
    """A program takes one group of heads. The programs of a group take the rows in turn."""
    group = tl.program_id(0)
    groups = tl.num_programs(0)
    slot = tl.arange(0, height)[:, None]
    at = tl.arange(0, dim)[None, :]
    is_query = slot < per_kv
    is_key = slot == per_kv
    is_value = slot == per_kv + 1
    weight = tl.load(weights + is_key * dim + at).to(tl.float32)  # a key's weights are the second row
    total = tl.zeros([height, dim], tl.float32)
    sign = tl.where(at < dim // 2, 1.0, -1.0)
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        kv = tl.cast(row, tl.int64) * groups + group
        query_grads = grad_q + (kv * per_kv + slot) * dim
        head = tl.where(is_query, query_grads, tl.where(is_key, grad_k, grad_v) + kv * dim)
        angle = row * (dim // 2) + at % (dim // 2)
        here = (kv * (per_kv + 2) + slot) * dim + at

        # Go back through RoPE, which pairs each element with the one half a head away.
        upstream = tl.load(head + at, slot < per_kv + 2, 0.0).to(tl.float32)
        opposite = tl.load(head + (at + dim // 2) % dim, slot <= per_kv, 0.0).to(tl.float32)
        turned = upstream * tl.load(cos + angle) + sign * opposite * tl.load(sin + angle)

        # Go back through the norm. Values passed through neither RoPE nor a norm.
        values = tl.load(x + here, slot <= per_kv, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, True) / dim + eps)
        unit = values * scale
        weighted = turned * weight
        result = scale * (weighted - unit * (tl.sum(weighted * unit, 1, True) / dim))
        tl.store(grad_x + here, tl.where(is_value, upstream, result), slot < per_kv + 2)
        total += turned * unit
    sums += (tl.program_id(1) * groups + group) * 2 * dim + at
    tl.store(sums, tl.sum(tl.where(is_query, total, 0.0), 0, True))
    tl.store(sums + dim, tl.sum(tl.where(is_key, total, 0.0), 0, True))
