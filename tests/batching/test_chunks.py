import random

import numpy as np
import pytest

from slimerl.batching.chunks import cut_into_chunks
from slimerl.batching.tree import build_tree


@pytest.mark.parametrize("seed", range(40))
def test_a_recurrence_over_the_chunks_gives_each_node_its_own_history(seed):
    rng = random.Random(seed)
    sequences = [np.array(rng.choices([1, 2], [9, 1], k=rng.randrange(14))) for _ in range(rng.randrange(7))]
    tree = build_tree(sequences, share=bool(seed % 4), size=4, multiple=4)
    chunks, none = cut_into_chunks(tree, 3, 2), len(tree.tokens)
    histories, states, start = [], [[]], 0
    for count in chunks.levels:
        ends = []
        for nodes, parent in zip(chunks.nodes[start : start + count], chunks.parents[start:], strict=False):
            histories += [[*states[parent], *nodes[: i + 1]] for i in range(3)]
            ends.append([node for node in histories[-1] if node != none])
        states, start = ends, start + count
    for path in tree.paths:
        for depth, node in enumerate(path):
            assert histories[chunks.places[node]] == list(path[: depth + 1])
            assert list(chunks.ancestors[node]) == [none, none, *path[:depth]][-2:]
    used = chunks.nodes[chunks.nodes != none]
    assert len(used) == len(set(used)) == max(1, len({node for path in tree.paths for node in path}))
