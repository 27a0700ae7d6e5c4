"""Packs sequences as a forest of prefix trees, in depth-first order.

A query sees a key when the query lies in the key's subtree: at or after the key, and before that subtree's
end.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slimerl.batching.prefixes import in_prefix_order, without_sharing
from slimerl.types.blocks import Rows


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Says where a sequence lies in a forest."""

    shared: int  # how many of its first tokens use nodes that an earlier sequence added
    own_nodes: slice  # the nodes of its other tokens
    last_node: int  # -1 if it has no tokens


@dataclass(frozen=True, kw_only=True)
class Tree:
    """A forest, with one node for each unique token."""

    tokens: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes]: depth
    ends: np.ndarray  # [nodes]: one past the last node of the subtree
    used: int  # the nodes before the padding
    placements: list[Placement]  # by sequence

    @property
    def paths(self) -> Iterator[np.ndarray]:
        """Yield, for each sequence, the node of each of its tokens. A list of paths could be too large."""
        return (self.path_to(placement.last_node) for placement in self.placements)

    def path_to(self, node: int) -> np.ndarray:
        """Return the nodes from a root down to this one."""
        return np.flatnonzero(self.ends[: node + 1] > node)

    def ancestors_at(self, nodes: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Return, for each node, the node on its path that has the given depth."""
        # In depth-first order, that is the last node of that depth at or before the given node.
        count = len(self.positions)
        by_depth = np.sort(self.positions * count + np.arange(count))
        found = np.searchsorted(by_depth, depths * count + nodes, side="right") - 1
        return by_depth[found] % count

    def without_roots(self) -> "Tree":
        """Return the forest of the same nodes in which each root stands alone, and its children are roots."""
        alone = np.arange(1, len(self.ends) + 1)
        return replace(
            self,
            positions=np.maximum(self.positions - 1, 0),
            ends=np.where(self.positions == 0, alone, self.ends),
            placements=[],
        )


def build_tree(
    sequences: Sequence[Rows],
    share: bool,
    size: int = 0,
    multiple: int = 1,
    routes: Sequence[Rows | None] = (),
) -> Tree:
    """Pack sequences into a forest. Without `share`, each is a tree of its own.

    The forest is padded to at least `size` nodes and to a multiple of `multiple`. A padding node sees only
    itself. With `routes`, two sequences share a token only if they also send it to the same experts.
    """
    order = in_prefix_order(sequences, routes) if share else without_sharing(sequences)
    nodes = sum(entry.length - entry.shared for entry in order)
    padded = math.ceil(max(nodes, size) / multiple) * multiple
    tokens = np.zeros(padded, np.int64)
    positions = np.zeros(padded, np.int64)
    ends = np.arange(1, padded + 1)

    placements = {}
    path = np.empty(max(map(len, sequences), default=0), np.int64)  # of the latest sequence
    depth = 0
    used = 0
    for entry in order:
        ends[path[entry.shared : depth]] = used  # no later sequence passes through these nodes
        depth = entry.length
        own_nodes = slice(used, used + depth - entry.shared)
        tokens[own_nodes] = sequences[entry.place][entry.shared :]
        positions[own_nodes] = np.arange(entry.shared, depth)
        path[entry.shared : depth] = np.arange(own_nodes.start, own_nodes.stop)
        last_node = int(path[depth - 1]) if depth else -1
        placements[entry.place] = Placement(shared=entry.shared, own_nodes=own_nodes, last_node=last_node)
        used = own_nodes.stop
    ends[path[:depth]] = used
    return Tree(
        tokens=tokens,
        positions=positions,
        ends=ends,
        used=used,
        placements=[placements[place] for place in range(len(sequences))],
    )
