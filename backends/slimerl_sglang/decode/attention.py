"""Computes decode attention piece by piece, and merges the partial results by their log-sum-exps.

It also computes prefill's attention if the cache is in FP8, which only our kernels can read.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from slimerl_sglang.decode.fp8_attention import LOG2_E, attend_new_tokens, attend_pieces
from slimerl_sglang.decode.fp8_cache import Scales, as_pairs, converts_fp8
from slimerl_sglang.decode.overlap import overlaps
from slimerl_sglang.decode.pieces import FIELDS, NARROW, NARROW_TABLE, WIDE_TABLE, Pieces, find_pieces

NO_WINDOW = 2**30
WIDE_PROGRAMS = 264  # kept few, since usually there is no wide piece and each program takes time to start


@dataclass(frozen=True)
class Tiles:
    """How a kernel launch divides its work."""

    rows: int
    keys: int
    warps: int = 4
    stages: int = 3


@dataclass(frozen=True)
class Slots:
    """Request i has the cache slots slots[indptr[i] : indptr[i + 1]]."""

    indptr: Tensor
    slots: Tensor


def tiles_for(value_dim: int) -> tuple[Tiles, Tiles]:
    """Return the tiles for narrow pieces, and those for wide ones.

    A tile's sums must fit the registers, and its keys must fit 99 KiB of shared memory.
    """
    # A narrow piece has little work for each key, so it is fastest with many programs of few warps.
    if value_dim <= 64:
        return Tiles(NARROW, keys=32, warps=1), Tiles(64, keys=64)
    if value_dim <= 128:
        return Tiles(NARROW, keys=64, warps=2), Tiles(64, keys=64)
    if value_dim <= 256:
        return Tiles(NARROW, keys=32), Tiles(32, keys=32)
    return Tiles(NARROW, keys=32, stages=2), Tiles(32, keys=16, warps=8, stages=2)


def fp8_tiles_for(size: int) -> tuple[Tiles, Tiles]:
    """Return the narrow and wide tiles for an FP8 cache.

    The wide tiles have as many rows as in `tiles_for`, so one plan serves both kinds of cache.
    """
    if size <= 64:
        return Tiles(NARROW, keys=32, warps=1), Tiles(64, keys=64)
    if size <= 128:
        return Tiles(NARROW, keys=32, warps=1, stages=5), Tiles(64, keys=64)
    return Tiles(NARROW, keys=64), Tiles(32, keys=32)


def prefill_tiles_for(size: int) -> Tiles:
    """Return the tiles of prefill over an FP8 cache."""
    if size <= 128:
        return Tiles(128, keys=64, warps=8, stages=5)
    return Tiles(64, keys=32, warps=8)


def merged_at_once(requests: int, value_dim: int) -> int:
    """Return how many pieces a program merges at a time. Few requests have many pieces each."""
    return 64 if requests <= 2 and value_dim <= 128 else 8


def narrow_leads(requests: int) -> bool:
    """Tell whether the narrow pieces are launched before the wide ones, which few requests seldom have."""
    return requests <= 32


def plan(query: Tensor, values: Tensor, indptr: Tensor, slots: Tensor) -> Pieces:
    """Find a step's pieces, which serve all of its layers.

    `query` is [requests, heads, size], and `values` is [slots, key-value heads, size].
    """
    requests, heads, _ = query.shape
    _, kv_heads, value_dim = values.shape
    _, wide = tiles_for(value_dim)
    return find_pieces(
        indptr, slots, requests=requests, kv_heads=kv_heads, per_kv=heads // kv_heads, rows=wide.rows
    )


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    slots: Tensor,
    pieces: Pieces,
    scale: float,
    sinks: Tensor | None = None,
    scales: Scales | None = None,
    starts_early: bool = False,
) -> None:
    """Write one layer's attention into `output`, which is [requests, heads, value size].

    `scales` are those of an FP8 cache. With `starts_early`, the pieces are read while earlier kernels still
    run, so it is not for the first layer after `plan`.
    """
    requests, heads, key_dim = query.shape
    _, kv_heads, value_dim = values.shape
    logs = query.new_empty(requests, heads, pieces.deepest, dtype=torch.float32)
    partial = logs.new_empty(*logs.shape, value_dim)
    overlap = overlaps(query.device)
    if scales is None:
        kernel = _attend
        narrow, wide = tiles_for(value_dim)
        main_dim = 2 ** int(math.log2(key_dim))  # a latent key is 512 + 64 wide
        cache = {
            "keys": keys,
            "values": values,
            "k_strides": keys.stride()[:2],
            "v_strides": values.stride()[:2],
            "main_dim": main_dim,
            "rest_dim": key_dim - main_dim,
            "value_dim": value_dim,
        }
    else:
        kernel = attend_pieces
        narrow, wide = fp8_tiles_for(value_dim)
        cache = _fp8_arguments(keys, values, scales)

    def launch(table: int, tiles: Tiles, programs: int, leads: bool) -> None:
        kernel[kv_heads, programs](
            query=query,
            slots=slots,
            order=pieces.order,
            lengths=pieces.lengths,
            table=pieces.tables[table],
            count=pieces.counts[table:],
            partial=partial,
            logs=logs,
            scale=scale * LOG2_E.value,
            deepest=pieces.deepest,
            q_strides=query.stride()[:2],
            heads=heads,
            per_kv=heads // kv_heads,
            height=tiles.rows,
            block=tiles.keys,
            overlap=overlap,
            leads=leads,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            launch_pdl=overlap and (starts_early or not leads),
            **cache,
        )

    wide_programs = triton.cdiv(WIDE_PROGRAMS, kv_heads)
    if narrow_leads(requests):
        launch(NARROW_TABLE, narrow, programs=pieces.programs, leads=True)
        if requests * heads > NARROW * kv_heads:
            launch(WIDE_TABLE, wide, programs=wide_programs, leads=False)
    else:
        launch(WIDE_TABLE, wide, programs=wide_programs, leads=True)
        launch(NARROW_TABLE, narrow, programs=pieces.programs, leads=False)
    merged = merged_at_once(requests, value_dim)
    _merge[heads, requests](
        partial=partial,
        logs=logs,
        order=pieces.order,
        depths=pieces.depths,
        sinks=sinks,
        output=output,
        deepest=pieces.deepest,
        strides=output.stride()[:2],
        heads=heads,
        dim=value_dim,
        block=merged,
        overlap=overlap,
        num_warps=triton.cdiv(merged, 16),
        launch_pdl=overlap,
    )


def prefill(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    *,
    scales: Scales,
    prefixes: Slots,
    new: Slots,
    most_new: int,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Write the attention of each request's new tokens into `output`, which is [tokens, heads, size].

    The new tokens' keys must be in the FP8 cache already, so a result does not depend on how much was cached.
    `most_new` is the most new tokens of one request, and `window` is how many earlier keys a token sees.
    """
    _, heads, size = query.shape
    kv_heads = keys.shape[1]
    per_kv = heads // kv_heads
    requests = len(new.indptr) - 1
    tiles = prefill_tiles_for(size)
    attend_new_tokens[triton.cdiv(most_new * per_kv, tiles.rows), kv_heads, requests](
        query=query,
        sinks=sinks,
        output=output,
        prefix_indptr=prefixes.indptr,
        prefix_slots=prefixes.slots,
        new_indptr=new.indptr,
        new_slots=new.slots,
        scale=scale * LOG2_E.value,
        window=NO_WINDOW if window is None else window,
        q_strides=query.stride()[:2],
        out_strides=output.stride()[:2],
        per_kv=per_kv,
        height=tiles.rows,
        block=tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **_fp8_arguments(keys, values, scales),
    )


def _fp8_arguments(keys: Tensor, values: Tensor, scales: Scales) -> dict[str, Any]:
    """Return the arguments that describe an FP8 cache to a kernel."""
    key_pairs = as_pairs(keys)
    return {
        "keys": key_pairs,
        "values": as_pairs(values),
        "scales": scales.current,
        "cache_strides": key_pairs.stride()[:2],
        "half": key_pairs.shape[2],
        "native": converts_fp8(keys.device),
    }


@triton.jit(do_not_specialize=["deepest"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,  # [pieces, FIELDS]
    count: tl.tensor,  # points at the number of pieces in the table
    partial: tl.tensor,  # [requests, heads, deepest, value_dim]: each piece's result
    logs: tl.tensor,  # [requests, heads, deepest]: each piece's log-sum-exp, in base 2
    scale: tl.tensor,
    deepest: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    heads: tl.constexpr,
    per_kv: tl.constexpr,
    main_dim: tl.constexpr,  # a key is read in two parts, since each must be a power of two wide
    rest_dim: tl.constexpr,
    value_dim: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
    leads: tl.constexpr,  # whether this is the first of a layer's two launches
) -> None:
    """A program takes one key-value head. The programs of a head take the table's pieces in turn."""
    if overlap and not leads:
        gdc_launch_dependents()
    kv_head = tl.program_id(0)
    dims = tl.arange(0, value_dim)
    keys = keys + kv_head * k_strides[1]
    values = values + kv_head * v_strides[1]
    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        piece = table + index * FIELDS
        rows = tl.load(piece) + tl.arange(0, height)
        live = tl.arange(0, height) < tl.load(piece + 1)
        first = tl.load(piece + 2)
        length = tl.load(piece + 3)
        depth = tl.load(piece + 4)
        place = rows // per_kv
        head = kv_head * per_kv + rows % per_kv
        # A row of a chain may end inside the piece, or before it.
        visible = tl.minimum(tl.load(lengths + place, live, 0) - tl.load(piece + 5), length)
        row = query + (tl.load(order + place, live, 0) * q_strides[0] + head * q_strides[1])[:, None]
        if overlap and leads:
            gdc_wait()
            gdc_launch_dependents()  # after the wait, so that the second launch need not wait to start
        q = tl.load(row + tl.arange(0, main_dim), live[:, None], 0.0)
        if rest_dim:
            q_rest = tl.load(row + main_dim + tl.arange(0, rest_dim), live[:, None], 0.0)

        # An online softmax: each row's largest score so far, its sum of weights, and its weighted values.
        top = tl.full([height], -1e30, tl.float32)  # finite, for a row that sees no key
        mass = tl.zeros([height], tl.float32)
        sums = tl.zeros([height, value_dim], tl.float32)
        for start in range(0, length, block):
            at = start + tl.arange(0, block)
            inside = at < length
            slot = tl.load(slots + first + at, inside, 0).to(tl.int64)[:, None]
            key = keys + slot * k_strides[0]
            scores = tl.dot(q, tl.load(key + tl.arange(0, main_dim), inside[:, None], 0.0).T)
            if rest_dim:
                scores += tl.dot(
                    q_rest, tl.load(key + main_dim + tl.arange(0, rest_dim), inside[:, None], 0.0).T
                )
            value = tl.load(values + slot * v_strides[0] + dims, inside[:, None], 0.0)
            scores = tl.where(at[None, :] < visible[:, None], scores * scale, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights = tl.exp2(scores - new_top[:, None])
            shrink = tl.exp2(top - new_top)
            sums = tl.dot(weights.to(value.dtype), value, sums * shrink[:, None])
            top = new_top
            mass = mass * shrink + tl.sum(weights, 1)

        out = ((place * heads + head) * deepest + depth).to(tl.int64)
        mass = tl.maximum(mass, 1e-30)
        tl.store(partial + out[:, None] * value_dim + dims, sums / mass[:, None], live[:, None])
        tl.store(logs + out, top + tl.log2(mass), live)
    if overlap and (leads or tl.program_id(1) == tl.num_programs(1) - 1):
        gdc_wait()  # even with no piece, a launch must not end before the one that it overlaps


@triton.jit(do_not_specialize=["deepest"])
def _merge(
    partial: tl.tensor,
    logs: tl.tensor,
    order: tl.tensor,
    depths: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    deepest: tl.tensor,
    strides: tl.tuple,
    heads: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A program merges the pieces of one head of one request, a block at a time."""
    if overlap:
        gdc_launch_dependents()
    head = tl.program_id(0)
    place = tl.program_id(1)
    dims = tl.arange(0, dim)
    first = ((place * heads + head) * deepest).to(tl.int64)
    depth = tl.load(depths + place)
    request = tl.load(order + place)
    if overlap:
        gdc_wait()
    top = float("-inf")
    mass = 0.0
    sums = tl.zeros([dim], tl.float32)
    if sinks is not None:  # a sink is one more logit, with no value
        top = tl.load(sinks + head).to(tl.float32) * LOG2_E
        mass = 1.0
    for start in range(0, depth, block):
        at = start + tl.arange(0, block)
        part_logs = tl.load(logs + first + at, at < depth, float("-inf"))
        parts = tl.load(partial + (first + at)[:, None] * dim + dims, (at < depth)[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(part_logs))
        weights = tl.exp2(part_logs - new_top)
        shrink = tl.exp2(top - new_top)
        sums = sums * shrink + tl.sum(parts * weights[:, None], 0)
        top = new_top
        mass = mass * shrink + tl.sum(weights)
    tl.store(output + request * strides[0] + head * strides[1] + dims, sums / mass)
