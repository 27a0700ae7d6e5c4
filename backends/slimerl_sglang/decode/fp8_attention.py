"""Holds the attention kernels that read an FP8 cache: one for a decode step's pieces, and one for prefill.

Queries and attention weights are in fp16, so only keys and values are rounded to FP8. SGLang's kernels
round all four.
"""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from slimerl_sglang.decode.fp8_cache import widen
from slimerl_sglang.decode.pieces import FIELDS

LOG2_E = tl.constexpr(math.log2(math.e))
FLOOR = tl.constexpr(-1e30)  # below every score, but finite, since a row may see no key of a block


@triton.jit(do_not_specialize=["deepest"])
def attend_pieces(
    query: tl.tensor,
    keys: tl.tensor,  # in pairs, as are the values
    values: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,  # [pieces, FIELDS]
    count: tl.tensor,  # points at the number of pieces in the table
    partial: tl.tensor,  # [requests, heads, deepest, 2 * half]: each piece's result
    logs: tl.tensor,  # [requests, heads, deepest]: each piece's log-sum-exp, in base 2
    scale: tl.tensor,
    deepest: tl.tensor,
    q_strides: tl.tuple,
    cache_strides: tl.tuple,
    heads: tl.constexpr,
    per_kv: tl.constexpr,
    half: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
    leads: tl.constexpr,  # whether this is the first of a layer's two launches
    native: tl.constexpr,
) -> None:
    """A program takes one key-value head. The programs of a head take the table's pieces in turn."""
    if overlap and not leads:
        gdc_launch_dependents()
    kv_head = tl.program_id(0)
    dims = tl.arange(0, half)
    key_scale = scale * tl.load(scales)
    value_scale = tl.load(scales + 1)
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
        seen = tl.minimum(tl.load(lengths + place, live, 0) - tl.load(piece + 5), length)
        row = query + (tl.load(order + place, live, 0) * q_strides[0] + head * q_strides[1])[:, None]
        if overlap and leads:
            gdc_wait()
            gdc_launch_dependents()  # after the wait, so that the second launch need not wait to start
        q_low = tl.load(row + dims, live[:, None], 0.0).to(tl.float16)
        q_high = tl.load(row + half + dims, live[:, None], 0.0).to(tl.float16)
        written_slot = tl.load(slots + first)  # read in place of keys past the end, so it needs no mask

        top = tl.full([height], FLOOR, tl.float32)
        mass = tl.zeros([height], tl.float32)
        low = tl.zeros([height, half], tl.float32)
        high = tl.zeros([height, half], tl.float32)
        for start in range(0, length, block):
            at = start + tl.arange(0, block)
            inside = at < length
            slot = tl.where(inside, tl.load(slots + first + at, inside, 0), written_slot).to(tl.int64)
            pairs = slot[:, None] * cache_strides[0] + kv_head * cache_strides[1] + dims
            visible = at[None, :] < seen[:, None]
            top, mass, low, high = _add_block(
                q_low, q_high, keys + pairs, values + pairs, visible, key_scale, top, mass, low, high, native
            )

        out = ((place * heads + head) * deepest + depth).to(tl.int64)
        result = partial + out[:, None] * (2 * half) + dims
        mass = tl.maximum(mass, 1e-20)  # for a row that saw no key
        factor = (value_scale / mass)[:, None]
        tl.store(result, low * factor, live[:, None])
        tl.store(result + half, high * factor, live[:, None])
        tl.store(logs + out, top + tl.log2(mass), live)
    if overlap and (leads or tl.program_id(1) == tl.num_programs(1) - 1):
        gdc_wait()  # even with no piece, a launch must not end before the one that it overlaps


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["prefix_slots", "new_slots"])
def attend_new_tokens(
    query: tl.tensor,
    keys: tl.tensor,  # in pairs, as are the values
    values: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    prefix_indptr: tl.tensor,
    prefix_slots: tl.tensor,
    new_indptr: tl.tensor,
    new_slots: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,  # how many earlier keys a token sees
    q_strides: tl.tuple,
    out_strides: tl.tuple,
    cache_strides: tl.tuple,
    per_kv: tl.constexpr,
    half: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    native: tl.constexpr,
) -> None:
    """A program takes one key-value head, and a tile of one request's rows: its new tokens' query heads."""
    kv_head = tl.program_id(1)
    request = tl.program_id(2)
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * height  # tiles with the most keys go first
    first_new = tl.load(new_indptr + request).to(tl.int32)
    new = tl.load(new_indptr + request + 1).to(tl.int32) - first_new
    if first_row >= new * per_kv:
        return
    first_cached = tl.load(prefix_indptr + request).to(tl.int32)
    cached = tl.load(prefix_indptr + request + 1).to(tl.int32) - first_cached
    dims = tl.arange(0, half)
    rows = first_row + tl.arange(0, height)
    live = (rows < new * per_kv)[:, None]
    token = (first_new + rows // per_kv).to(tl.int64)
    head = kv_head * per_kv + rows % per_kv
    position = (cached + rows // per_kv)[:, None]
    row = query + (token * q_strides[0] + head * q_strides[1])[:, None]
    q_low = tl.load(row + dims, live, 0.0).to(tl.float16)
    q_high = tl.load(row + half + dims, live, 0.0).to(tl.float16)
    key_scale = scale * tl.load(scales)

    top = tl.full([height], FLOOR, tl.float32)
    mass = tl.zeros([height], tl.float32)
    low = tl.zeros([height, half], tl.float32)
    high = tl.zeros([height, half], tl.float32)
    if sinks is not None:  # a sink is one more logit, with no value
        top = tl.load(sinks + head).to(tl.float32) * LOG2_E
        mass += 1.0
    begin = tl.maximum(cached + first_row // per_kv - window, 0)
    end = cached + tl.minimum((first_row + height - 1) // per_kv + 1, new)
    for start in range(begin, end, block):
        at = start + tl.arange(0, block)
        read = tl.minimum(at, end - 1)  # a key past the end is hidden, but must be a number
        slot = tl.load(prefix_slots + first_cached + read, read < cached, 0).to(tl.int64)
        slot += tl.load(new_slots + first_new + read - cached, read >= cached, 0)
        pairs = slot[:, None] * cache_strides[0] + kv_head * cache_strides[1] + dims
        visible = (at[None, :] <= position) & (at[None, :] >= position - window)
        top, mass, low, high = _add_block(
            q_low, q_high, keys + pairs, values + pairs, visible, key_scale, top, mass, low, high, native
        )

    result = output + (token * out_strides[0] + head * out_strides[1])[:, None] + dims
    factor = (tl.load(scales + 1) / tl.maximum(mass, 1e-20))[:, None]
    tl.store(result, low * factor, live)
    tl.store(result + half, high * factor, live)


@triton.jit
def _add_block(
    q_low: tl.tensor,
    q_high: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    native: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to an online softmax.

    Its state is each row's largest score, its sum of weights, and both halves of its weighted values.
    """
    k_low, k_high = widen(tl.load(keys), native)
    v_low, v_high = widen(tl.load(values), native)
    scores = tl.dot(q_high, k_high.T, tl.dot(q_low, k_low.T))
    scores = tl.where(visible, scores * scale, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    shrink = tl.exp2(top - new_top)
    low = tl.dot(weights.to(tl.float16), v_low, low * shrink[:, None])
    high = tl.dot(weights.to(tl.float16), v_high, high * shrink[:, None])
    return new_top, mass * shrink + tl.sum(weights, 1), low, high
