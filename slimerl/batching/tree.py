"""Packs sequences as a forest of prefix trees, in depth-first order.

A query sees a key when the key is not after it, and it is before the end of the key's subtree.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tree:
    tokens: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes]: depth
    ends: np.ndarray  # [nodes]: one past the last node of the subtree
    paths: list[np.ndarray]  # for each sequence, the node of each of its tokens


def build_tree(sequences: list[np.ndarray], share: bool, size: int = 0, multiple: int = 1) -> Tree:
    """Padding, up to at least `size` and to a multiple of `multiple`, is nodes that see only themselves."""
    order = prefix_order(sequences) if share else range(len(sequences))
    paths = [np.empty(0, np.int64)] * len(sequences)
    used, previous = 0, None
    for i in order:
        shared = common_prefix(sequences[previous], sequences[i]) if share and previous is not None else 0
        fresh = np.arange(used, used + len(sequences[i]) - shared)
        paths[i] = fresh if previous is None else np.concatenate([paths[previous][:shared], fresh])
        used, previous = used + len(fresh), i

    padded = -(-max(used, size) // multiple) * multiple
    tokens, positions, ends = np.zeros(padded, np.int64), np.zeros(padded, np.int64), np.arange(1, padded + 1)
    for sequence, path in zip(sequences, paths, strict=True):
        if len(path):
            tokens[path], positions[path] = sequence, np.arange(len(path))
            ends[path] = np.maximum(ends[path], path[-1] + 1)
    return Tree(tokens, positions, ends, paths)


def leaf_paths(tree: Tree) -> list[np.ndarray]:
    """From a root to each leaf, in the leaves' order. The padding counts as one more path."""
    by_leaf = {path[-1]: path for path in tree.paths if len(path) and tree.ends[path[-1]] == path[-1] + 1}
    padding = np.arange(max(by_leaf, default=-1) + 1, len(tree.ends))
    return [by_leaf[leaf] for leaf in sorted(by_leaf)] + [padding] * bool(len(padding))


def prefix_order(sequences: list[np.ndarray]) -> list[int]:
    """An order in which each sequence shares the most with the one before it."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
