"""Backward passes that read their inputs once. torch's compiler makes two kernels of each."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
NORM_PROGRAMS = 1024  # each sums the weight's gradient over its own rows, so the order is fixed


def swiglu_backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of x, and the output."""
    (rows, width), grad, x = grad.shape, grad.contiguous(), x.contiguous()
    grad_x, output = torch.empty_like(x), torch.empty_like(grad)
    _swiglu[(rows * triton.cdiv(width, BLOCK),)](grad, x, grad_x, output, width, BLOCK)
    return grad_x, output


def norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x and of the weight, and the output."""
    (rows, width), grad, x = grad.shape, grad.contiguous(), x.contiguous()
    grad_x, output, block = torch.empty_like(x), torch.empty_like(x), triton.next_power_of_2(width)
    sums = x.new_empty(min(rows, NORM_PROGRAMS), width, dtype=torch.float32)
    warps = min(max(block // 512, 1), 16)
    _norm[(len(sums),)](grad, x, weight, grad_x, sums, output, rows, eps, width, block, num_warps=warps)
    return grad_x, sums.sum(0), output


def heads_backward(
    grads: Sequence[Tensor], x: Tensor, cos: Tensor, sin: Tensor, weights: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Through RoPE and the norms, from queries, keys and values to x and the two norms' weights."""
    rows, groups, slots, dim = x.shape
    programs, height = min(rows, 4 * NORM_PROGRAMS // groups), triton.next_power_of_2(slots)
    grad_x, sums = torch.empty_like(x), x.new_empty(programs * groups, 2, dim, dtype=torch.float32)
    tensors = (each.contiguous() for each in (*grads, x, cos, sin, weights))
    warps = min(max(height * dim // 512, 1), 8)
    _heads[groups, programs](*tensors, grad_x, sums, rows, eps, slots - 2, dim, height, num_warps=warps)
    return grad_x, sums.sum(0)


@triton.jit
def _swiglu(
    grad: tl.tensor, x: tl.tensor, grad_x: tl.tensor, output: tl.tensor, width: tl.constexpr,
    block: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, block)
    row = (tl.program_id(0) // blocks).to(tl.int64) * width
    at = tl.program_id(0) % blocks * block + tl.arange(0, block)
    inside, gates, ups = at < width, 2 * row + at, 2 * row + width + at
    gate, up = tl.load(x + gates, inside).to(tl.float32), tl.load(x + ups, inside).to(tl.float32)
    upstream, sigmoid = tl.load(grad + row + at, inside).to(tl.float32), tl.sigmoid(gate)
    active = gate * sigmoid
    tl.store(grad_x + gates, upstream * up * (sigmoid + active * (1 - sigmoid)), inside)
    tl.store(grad_x + ups, upstream * active, inside)
    tl.store(output + row + at, active * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, grad_x: tl.tensor, sums: tl.tensor, output: tl.tensor,
    rows: tl.tensor, eps: tl.tensor, width: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.arange(0, block)
    inside, total = at < width, tl.zeros([block], tl.float32)
    weights = tl.load(weight + at, inside, 0.0).to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        here = tl.cast(row, tl.int64) * width + at
        values = tl.load(x + here, inside, 0.0).to(tl.float32)
        upstream = tl.load(grad + here, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values) / width + eps)
        unit, weighted = values * scale, upstream * weights
        tl.store(grad_x + here, scale * (weighted - unit * (tl.sum(weighted * unit) / width)), inside)
        tl.store(output + here, unit * weights, inside)
        total += upstream * unit
    tl.store(sums + tl.program_id(0) * width + at, total, inside)


@triton.jit(do_not_specialize=["rows"])
def _heads(
    grad_q: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, x: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    weights: tl.tensor, grad_x: tl.tensor, sums: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    per_kv: tl.constexpr, dim: tl.constexpr, height: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one group of heads, of every so many tokens."""
    group, groups = tl.program_id(0), tl.num_programs(0)
    slot, at = tl.arange(0, height)[:, None], tl.arange(0, dim)[None, :]
    query, key, value = slot < per_kv, slot == per_kv, slot == per_kv + 1
    weight = tl.load(weights + key * dim + at).to(tl.float32)
    total, sign = tl.zeros([height, dim], tl.float32), tl.where(at < dim // 2, 1.0, -1.0)
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        kv = tl.cast(row, tl.int64) * groups + group
        head = tl.where(query, grad_q + (kv * per_kv + slot) * dim, tl.where(key, grad_k, grad_v) + kv * dim)
        angle, here = row * (dim // 2) + at % (dim // 2), (kv * (per_kv + 2) + slot) * dim + at
        upstream = tl.load(head + at, slot < per_kv + 2, 0.0).to(tl.float32)
        opposite = tl.load(head + (at + dim // 2) % dim, slot <= per_kv, 0.0).to(tl.float32)
        turned = upstream * tl.load(cos + angle) + sign * opposite * tl.load(sin + angle)
        values = tl.load(x + here, slot <= per_kv, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, True) / dim + eps)
        unit, weighted = values * scale, turned * weight
        result = scale * (weighted - unit * (tl.sum(weighted * unit, 1, True) / dim))
        tl.store(grad_x + here, tl.where(value, upstream, result), slot < per_kv + 2)
        total += turned * unit
    sums += (tl.program_id(1) * groups + group) * 2 * dim + at
    tl.store(sums, tl.sum(tl.where(query, total, 0.0), 0, True))
    tl.store(sums + dim, tl.sum(tl.where(key, total, 0.0), 0, True))
