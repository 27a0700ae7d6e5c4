"""Splits one optimizer step over the DP ranks, and each rank's share into micro-batches."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from slimerl.batching.tree import common_prefix, prefix_order
from slimerl.plan.plan import Packing
from slimerl.types.batch import MicroBatch, Sequence

type Cost = Callable[[int, int, int], int]  # of unique tokens, attended pairs and loss tokens

IMBALANCE = 1.1  # groups are cut only while the busiest rank is this far above the mean
CUT_ROUNDS = 10


@dataclass(eq=False)
class _Chunk:
    """Sequences of one group that stay together."""

    sequences: list[Sequence] = field(default_factory=list)
    tokens: int = 0
    work: int = 0


def split_step(sequences: list[Sequence], ranks: int, packing: Packing, cost: Cost) -> list[list[MicroBatch]]:
    """Every rank gets as many micro-batches, some maybe empty. A sequence over the budget gets its own."""
    groups = defaultdict(list)
    for sequence in sequences:
        groups[sequence.group].append(sequence)
    chunks = [chunk for group in groups.values() for chunk in _chunks(group, packing, cost)]
    batches = [_fill(share, packing) for share in _share_out(chunks, ranks, packing, cost)]
    count = max(1, *map(len, batches))
    return [each + [[] for _ in range(count - len(each))] for each in batches]


def _share_out(chunks: list[_Chunk], ranks: int, packing: Packing, cost: Cost) -> list[list[_Chunk]]:
    """Halves a chunk of each busy rank, round by round, and takes the round that would finish first."""
    trials = [_balance(chunks, ranks)]
    for _ in range(CUT_ROUNDS):
        limit = IMBALANCE * _work(chunks) / ranks
        busy = [max(share, key=lambda c: len(c.sequences)) for share in trials[-1] if _work(share) > limit]
        if all(len(chunk.sequences) == 1 for chunk in busy):
            break
        chunks = [chunk for chunk in chunks if chunk not in busy]
        for chunk in busy:
            half = len(chunk.sequences) // 2
            for part in (chunk.sequences[:half], chunk.sequences[half:]):
                chunks += _chunks(part, packing, cost)
        trials.append(_balance(chunks, ranks))
    return min(trials, key=lambda shares: max(map(_work, shares)))


def _chunks(group: list[Sequence], packing: Packing, cost: Cost) -> list[_Chunk]:
    inputs = [sequence.inputs(packing.whole_samples) for sequence in group]
    chunks: list[_Chunk] = []
    previous = None
    for i in prefix_order(inputs):
        length = len(inputs[i])
        shared = 0 if previous is None else common_prefix(inputs[previous], inputs[i])
        if (
            previous is None
            or not packing.share_prefixes
            or chunks[-1].tokens + length - shared > packing.max_tokens
            or len(chunks[-1].sequences) == packing.max_samples
        ):
            chunks.append(_Chunk())
            shared = 0
        chunk, previous = chunks[-1], i
        chunk.sequences.append(group[i])
        chunk.tokens += length - shared
        chunk.work += cost(length - shared, (length**2 - shared**2) // 2, len(group[i].targets))
    return chunks


def _work(share: list[_Chunk]) -> int:
    return sum(chunk.work for chunk in share)


def _balance(chunks: list[_Chunk], ranks: int) -> list[list[_Chunk]]:
    shares: list[list[_Chunk]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for chunk in sorted(chunks, key=lambda chunk: -chunk.work):
        load, rank = loads[0]
        shares[rank].append(chunk)
        heapq.heapreplace(loads, (load + chunk.work, rank))
    return shares


def _fill(chunks: list[_Chunk], packing: Packing) -> list[MicroBatch]:
    """Best fit, largest first."""
    batches: list[MicroBatch] = []
    room: list[tuple[int, int]] = []  # free tokens and place in `batches`, ascending
    for chunk in sorted(chunks, key=lambda chunk: -chunk.tokens):
        at = bisect.bisect_left(room, (chunk.tokens, 0))
        most = packing.max_samples
        if at < len(room) and (not most or len(batches[room[at][1]]) + len(chunk.sequences) <= most):
            free, batch = room.pop(at)
        else:
            free, batch = packing.max_tokens, len(batches)
            batches.append([])
        batches[batch] += chunk.sequences
        if len(batches[batch]) != most:
            bisect.insort(room, (free - chunk.tokens, batch))
    return batches
