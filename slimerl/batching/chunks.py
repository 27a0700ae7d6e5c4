"""Cuts a forest of prefix trees into chunks, so that a recurrence passes each shared prefix once.

A chunk is a stretch of nodes with no fork inside. It starts from the state at the end of its parent chunk,
so all chunks of one level, which have equally many chunks above them, can run side by side.
"""

from dataclasses import dataclass

import numpy as np

from slimerl.batching.tree import Tree


@dataclass(frozen=True)
class Chunks[Array]:
    """In these tables, the number of nodes stands for no node."""

    levels: list[int]  # how many chunks each has
    nodes: Array  # [chunks, size], level by level
    parents: Array  # [chunks]: the parent's place within its own level, and 0 in the first level
    places: Array  # [nodes]: where each is in `nodes`, if that is flat. Padding has the size of `nodes`
    ancestors: Array  # [nodes, depth], the furthest first


def cut_into_chunks(tree: Tree, size: int, depth: int) -> Chunks[np.ndarray]:
    count = len(tree.tokens)
    parent = np.full(count + 1, count)
    for path in tree.paths:
        parent[path[1:]] = path[:-1]
    used = max([1, *(path[-1] + 1 for path in tree.paths if len(path))])
    nodes, above = np.arange(used), parent[:used]
    goes_on = (above == nodes - 1) & (np.bincount(above, minlength=count + 1)[above] == 1)
    offsets = (nodes - np.maximum.accumulate(np.where(goes_on, 0, nodes))) % size
    chunk_of = np.cumsum(offsets == 0) - 1

    firsts = above[offsets == 0]
    parents = np.where(firsts < count, chunk_of[np.minimum(firsts, used - 1)], -1)
    level = np.zeros(len(parents), np.int64)
    for chunk in np.flatnonzero(parents >= 0):  # depth first, a parent comes before its children
        level[chunk] = level[parents[chunk]] + 1
    order, levels = np.argsort(level, kind="stable"), np.bincount(level)
    rank = np.argsort(order)
    in_level = rank - (np.cumsum(levels) - levels)[level]

    table, places = np.full(len(parents) * size, count), np.full(count, len(parents) * size)
    places[:used] = rank[chunk_of] * size + offsets
    table[places[:used]] = nodes
    ancestors, step = np.empty((count, depth), np.int64), np.arange(count)
    for column in reversed(range(depth)):
        ancestors[:, column] = step = parent[step]
    sources = np.where(parents < 0, 0, in_level[parents])[order]
    return Chunks(levels.tolist(), table.reshape(-1, size), sources, places, ancestors)
