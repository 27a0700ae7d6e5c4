"""Holds the two kernels that run between a layer's products. Each adds up a product's partial sums first."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from slimerl_sglang.decode.overlap import overlaps


@dataclass(frozen=True, kw_only=True)
class HeadNorms:
    """The weights of the RMS norms of each query head and of each key head."""

    query: Tensor
    key: Tensor
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Cache:
    """A layer's keys and values, each a contiguous [slots, heads, size], and the slot of each new row."""

    keys: Tensor
    values: Tensor
    slots: Tensor


def add_and_norm(parts: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Add `parts`, which is [splits, rows, size], to `residual` in place, and return the sum's RMS norm."""
    splits, rows, size = parts.shape
    output = torch.empty_like(residual, dtype=weight.dtype)
    width = triton.next_power_of_2(size)
    overlap = overlaps(parts.device)
    _add_and_norm[(rows,)](
        parts=parts,
        residual=residual,
        weight=weight,
        output=output,
        epsilon=epsilon,
        size=size,
        width=width,
        splits=splits,
        overlap=overlap,
        num_warps=min(max(width // 256, 1), 16),
        launch_pdl=overlap,
    )
    return output


def finish_heads(
    parts: Tensor,
    *,
    bias: Tensor | None,
    norms: HeadNorms | None,
    rotations: Tensor,
    positions: Tensor,
    kv_heads: int,
    dtype: torch.dtype,
    cache: Cache | None,
) -> Tensor:
    """Return each row's queries, keys and values, after the bias, the norms and RoPE.

    `parts` is [splits, rows, outputs], and `rotations` holds each position's cosines and then its sines.
    With a `cache`, the keys and values are also stored there.
    """
    splits, rows, outputs = parts.shape
    size = rotations.shape[1]
    per_kv = outputs // (kv_heads * size) - 2
    output = parts.new_empty(rows, outputs, dtype=dtype)
    overlap = overlaps(parts.device)
    _finish_heads[rows, kv_heads](
        parts=parts,
        bias=bias,
        query_norm=norms and norms.query,
        key_norm=norms and norms.key,
        epsilon=norms and norms.epsilon,
        rotations=rotations,
        positions=positions,
        keys=cache and cache.keys,
        values=cache and cache.values,
        slots=cache and cache.slots,
        output=output,
        kv_heads=kv_heads,
        per_kv=per_kv,
        height=triton.next_power_of_2(per_kv + 2),
        size=size,
        splits=splits,
        overlap=overlap,
        num_warps=2,
        launch_pdl=overlap,
    )
    return output


@triton.jit
def _total(parts: tl.tensor, inside: tl.tensor, stride: tl.tensor, splits: tl.constexpr) -> tl.tensor:
    total = tl.load(parts, inside, 0.0).to(tl.float32)
    for split in tl.static_range(1, splits):
        total += tl.load(parts + split * stride, inside, 0.0)
    return total


@triton.jit
def _add_and_norm(
    parts: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    splits: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A program takes one row."""
    if overlap:
        gdc_launch_dependents()
    inside = tl.arange(0, width) < size
    at = tl.program_id(0) * size + tl.arange(0, width)
    weights = tl.load(weight + tl.arange(0, width), inside)
    if overlap:
        gdc_wait()
    x = tl.load(residual + at, inside, 0.0) + _total(parts + at, inside, tl.num_programs(0) * size, splits)
    tl.store(residual + at, x, inside)
    tl.store(output + at, x * tl.rsqrt(tl.sum(x * x) / size + epsilon) * weights, inside)


@triton.jit
def _finish_heads(
    parts: tl.tensor,
    bias: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    output: tl.tensor,
    kv_heads: tl.constexpr,
    per_kv: tl.constexpr,
    height: tl.constexpr,
    size: tl.constexpr,
    splits: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A program takes one row's query heads of one key-value head, then its key, and then its value.

    RoPE turns element i of a head with element i + size / 2, so each head is held as two halves.
    """
    if overlap:
        gdc_launch_dependents()
    half: tl.constexpr = size // 2
    outputs: tl.constexpr = kv_heads * (per_kv + 2) * size
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    member = tl.arange(0, height)[:, None]
    is_key = member == per_kv
    is_value = member == per_kv + 1
    inside = member < per_kv + 2
    dims = tl.arange(0, half)[None, :]
    column = tl.where(member < per_kv, kv_head * per_kv + member, member * kv_heads + kv_head) * size + dims
    rotation = rotations + tl.load(positions + row).to(tl.int64) * size + dims
    cos = tl.where(is_value, 1.0, tl.load(rotation))
    sin = tl.where(is_value, 0.0, tl.load(rotation + half))
    if query_norm is not None:
        low_weights = tl.where(is_key, tl.load(key_norm + dims), tl.load(query_norm + dims))
        high_weights = tl.where(is_key, tl.load(key_norm + half + dims), tl.load(query_norm + half + dims))
    if slots is not None:
        place = (tl.load(slots + row).to(tl.int64) * kv_heads + kv_head) * size + dims
    if overlap:
        gdc_wait()

    at = row * outputs + column
    low = _total(parts + at, inside, tl.num_programs(0) * outputs, splits)
    high = _total(parts + at + half, inside, tl.num_programs(0) * outputs, splits)
    if bias is not None:
        low += tl.load(bias + column, inside, 0.0)
        high += tl.load(bias + column + half, inside, 0.0)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / size + epsilon)
        low *= tl.where(is_value, 1.0, scale * low_weights)
        high *= tl.where(is_value, 1.0, scale * high_weights)
    turned_low = low * cos - high * sin
    turned_high = high * cos + low * sin
    tl.store(output + at, turned_low, inside)
    tl.store(output + at + half, turned_high, inside)
    if slots is not None:
        cached = tl.where(is_key, keys, values) + place
        tl.store(cached, turned_low, is_key | is_value)
        tl.store(cached + half, turned_high, is_key | is_value)
