"""Finds the prefixes that a decode step's requests share, and cuts the attention over them into pieces.

Requests share a prefix where they hold the same cache slots. Sorted by their slots, those under one prefix
are neighbours, and so are their query rows: one for each request and each query head of a key-value head.
A piece is a range of those rows against a range of keys. All of it runs on the device, so a CUDA graph can
hold it.

With speculation, a request comes once more for each draft, one key longer each time. These copies form a
chain, in which each is a prefix of the next. A chain is never cut apart: its rows read the same pieces, each
up to its own length.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

LEVELS = 6  # the most nested prefixes that are shared; each request reads a deeper prefix by itself
SHORTEST = 64  # tokens; a shorter common run is not worth sharing
NARROW = 16  # rows: the fewest that the tensor cores take. Wider pieces have a kernel launch of their own
BLOCK = 64  # a prefix is cut at multiples of this many keys
PROGRAMS = 2048  # a step's keys are divided among this many programs, over all key-value heads
FEW_REQUESTS = 16  # these get half the programs, or the pieces would be too short to pay for their start
# A piece's fields: first row, rows, first key, keys, and how many pieces and how many keys precede it.
FIELDS = tl.constexpr(6)
NARROW_TABLE = 0
WIDE_TABLE = 1


@dataclass(frozen=True)
class Pieces:
    """A step's attention, cut into pieces. A request's place is its position in the sorted order."""

    order: Tensor  # the request at each place
    lengths: Tensor  # how many keys the request at each place has
    tables: Tensor  # [2, capacity, FIELDS]: the narrow pieces, and the wide ones
    counts: Tensor  # how many rows of each table are filled
    depths: Tensor  # how many pieces the request at each place has
    deepest: int  # the most pieces that a request can have
    programs: int  # usually no fewer than the narrow pieces


def find_pieces(
    indptr: Tensor, slots: Tensor, requests: int, kv_heads: int, per_kv: int, rows: int
) -> Pieces:
    """Cut a step's attention into pieces of at most `rows` rows.

    Request i has the keys in slots[indptr[i] : indptr[i + 1]].
    """
    cuts = min(max(4096 // requests, 4), 64)  # the most parts that the longest request's keys are cut into
    programs = PROGRAMS // 2 if requests <= FEW_REQUESTS else PROGRAMS
    target = programs // kv_heads
    deepest = cuts + LEVELS
    tiles = triton.cdiv(per_kv, rows)
    capacity = triton.cdiv(requests * tiles * deepest, 16) * 16  # aligned, or Triton would compile again
    ranks, order, common, lengths, depths, counts = indptr.new_empty(6, triton.cdiv(requests, 4) * 4)
    tables = indptr.new_empty(2, capacity, FIELDS.value)
    width = max(triton.next_power_of_2(requests), 512)
    grid = (requests,)
    _rank[grid](indptr=indptr, slots=slots, ranks=ranks, counts=counts, requests=requests, width=width)
    _sort[grid](
        indptr=indptr,
        slots=slots,
        ranks=ranks,
        order=order,
        common=common,
        lengths=lengths,
        requests=requests,
        width=width,
    )
    _cut[grid](
        indptr=indptr,
        order=order,
        common=common,
        lengths=lengths,
        tables=tables,
        counts=counts,
        depths=depths,
        requests=requests,
        capacity=capacity,
        cuts=cuts,
        target=target,
        per_kv=per_kv,
        rows=rows,
        narrow=NARROW,
        block=BLOCK,
        levels=LEVELS,
        shortest=SHORTEST,
        width=width,
    )
    return Pieces(
        order=order,
        lengths=lengths,
        tables=tables,
        counts=counts,
        depths=depths,
        deepest=deepest,
        programs=min(target + requests * tiles, capacity),
    )


@triton.jit(do_not_specialize=["requests"])
def _rank(
    indptr: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    requests: tl.tensor,
    width: tl.constexpr,
) -> None:
    """Count the requests that sort before this one. A binary search finds where each first differs."""
    me = tl.program_id(0)
    others = tl.arange(0, width)
    mine = tl.load(indptr + me)
    theirs = tl.load(indptr + others, others < requests, 0)
    my_length = tl.load(indptr + me + 1) - mine
    their_lengths = tl.load(indptr + others + 1, others < requests, 0) - theirs
    low = tl.zeros_like(theirs)
    high = tl.minimum(their_lengths, my_length)
    while tl.max(high - low) > 0:
        going = high > low
        middle = (low + high) // 2
        same = tl.load(slots + mine + middle, going, 0) == tl.load(slots + theirs + middle, going, 0)
        low = tl.where(going & same, middle + 1, low)
        high = tl.where(going & ~same, middle, high)
    my_next = tl.load(slots + mine + low, low < my_length, -1)
    their_next = tl.load(slots + theirs + low, low < their_lengths, -1)
    tl.store(ranks + me, tl.sum(((others < requests) & (their_next < my_next)).to(tl.int32)))
    tl.store(counts + others, 0, (me == 0) & (others < 2))  # the two tables start empty


@triton.jit(do_not_specialize=["requests"])
def _sort(
    indptr: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    common: tl.tensor,
    lengths: tl.tensor,
    requests: tl.tensor,
    width: tl.constexpr,
) -> None:
    """Put a request in its place, with the length of the prefix that it shares with the one before.

    Every slot is compared, since the scheduler may be rewriting a table, which could mislead a binary search.
    """
    me = tl.program_id(0)
    others = tl.arange(0, width)
    keys = tl.load(ranks + others, others < requests, requests) * width + others
    before = keys < tl.load(ranks + me) * width + me
    place = tl.sum(before.to(tl.int32))
    previous = tl.max(tl.where(before, keys, 0)) % width
    mine = tl.load(indptr + me)
    theirs = tl.load(indptr + previous)
    length = tl.load(indptr + me + 1) - mine
    end = tl.where(place > 0, tl.minimum(length, tl.load(indptr + previous + 1) - theirs), 0)
    start = 0
    while start < end:
        at = start + tl.arange(0, 1024)
        same = tl.load(slots + mine + at, at < end, 0) == tl.load(slots + theirs + at, at < end, 0)
        end = tl.min(tl.where(same, end, at))
        start += 1024
    tl.store(order + place, me)
    tl.store(common + place, end)
    tl.store(lengths + place, length)


@triton.jit(do_not_specialize=["requests", "capacity", "cuts"])
def _cut(
    indptr: tl.tensor,
    order: tl.tensor,
    common: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    counts: tl.tensor,
    depths: tl.tensor,
    requests: tl.tensor,
    capacity: tl.tensor,
    cuts: tl.tensor,
    target: tl.tensor,
    per_kv: tl.constexpr,
    rows: tl.constexpr,
    narrow: tl.constexpr,
    block: tl.constexpr,
    levels: tl.constexpr,
    shortest: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Walk from the root to one request, and list the pieces whose first row is one of its own."""
    place = tl.program_id(0)
    places = tl.arange(0, width)
    shared = tl.load(common + places, places < requests, 0)
    all_lengths = tl.load(lengths + places, places < requests, 0)
    # The most keys in a piece.
    size = tl.maximum(tl.cdiv(tl.sum(all_lengths - shared), target), tl.cdiv(tl.max(all_lengths), cuts))
    size = tl.maximum(tl.cdiv(size, block), 2) * block
    # A request is chained if the request before it is its prefix. A chain's last request has all its keys.
    chained = shared == tl.load(lengths + places - 1, (places > 0) & (places < requests), -1)
    longest = tl.min(tl.where(~chained & (places > place), places, requests)) - 1
    base = tl.load(indptr + tl.load(order + longest))
    length = tl.load(lengths + longest)
    done = 0
    depth = 0
    level = 0
    while done < length:
        # The requests from `first` to before `last` share the keys from `done` to `end`.
        apart = ((shared < done + shortest) | (level >= levels)) & ~chained
        first = tl.max(tl.where(apart & (places <= place), places, 0))
        last = tl.min(tl.where(apart & (places > place), places, requests))
        end = tl.min(tl.where((places > first) & (places < last) & ~chained, shared, length))
        # Those keys are cut into equal parts, and those requests' rows into tiles.
        step = tl.cdiv(tl.cdiv(end - done, tl.cdiv(end - done, size)), block) * block
        parts = tl.cdiv(end - done, step)
        row = first * per_kv + tl.cdiv((place - first) * per_kv, rows) * rows
        while row < (place + 1) * per_kv:
            part = tl.arange(0, 64)
            height = tl.minimum(rows, last * per_kv - row)
            table = (height > narrow).to(tl.int32)  # NARROW_TABLE or WIDE_TABLE
            start = done + part * step
            piece = tables + (table * capacity + tl.atomic_add(counts + table, parts) + part) * FIELDS
            tl.store(piece, row, part < parts)
            tl.store(piece + 1, height, part < parts)
            tl.store(piece + 2, base + start, part < parts)
            tl.store(piece + 3, tl.minimum(step, end - start), part < parts)
            tl.store(piece + 4, depth + part, part < parts)
            tl.store(piece + 5, start, part < parts)
            row += rows
        done = end
        depth = depth + parts
        level = level + 1
    tl.store(depths + place, depth)
