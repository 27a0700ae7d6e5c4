"""Flex attention's tables of blocks against the dense mask. The kernel itself needs a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slimerl.batching.context_ranks import deal_for_runs, deal_in_turn
from slimerl.batching.tree import build_tree
from testkit import ranks

pytestmark = pytest.mark.e2e  # it imports Megatron

RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 60, 128, 129, 300])), min_size=1, max_size=3)


def _blocks(counts, indices):
    found = np.zeros(indices.shape[2:], bool)
    for row, count, columns in zip(found, counts[0, 0], indices[0, 0], strict=True):
        row[columns[:count]] = True
    return found


def _check_many():
    from slimerl_megatron.layers.tree_attention import FLEX_BLOCK, ContextSplit, block_tables

    full_blocks = []

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(RUNS, min_size=1, max_size=4),
        st.booleans(),
        st.integers(1, 3),
        st.sampled_from([0, 50, 300]),
        st.sampled_from([deal_in_turn, deal_for_runs]),
    )
    def check(runs, share, cp, window, deal):
        rows = [np.concatenate([np.full(length, token) for token, length in row]) for row in runs]
        tree = build_tree(rows, share, multiple=FLEX_BLOCK * cp)
        dense = np.eye(len(tree.tokens), dtype=bool)
        for path in tree.paths:
            causal = np.tri(len(path), dtype=bool)
            dense[np.ix_(path, path)] |= (
                causal & ~np.tri(len(path), k=-window, dtype=bool) if window else causal
            )
        dealt = deal(tree, cp, FLEX_BLOCK)
        for split in (ContextSplit(dealt, rank, torch.device("cpu")) for rank in range(cp)):
            tables = block_tables(tree, split, window or None)
            partial, full, partial_by_key, full_by_key = (_blocks(*tables[i : i + 2]) for i in (0, 2, 4, 6))
            mine = split.mine(dense).reshape(len(full), FLEX_BLOCK, -1, FLEX_BLOCK)
            assert (partial | full)[mine.any((1, 3))].all()  # nothing visible is left out
            assert mine.all((1, 3))[full].all()  # what skips the mask is all visible
            assert not (partial & full).any()
            assert (partial_by_key == partial.T).all() and (full_by_key == full.T).all()
            if not window:  # and no work is wasted
                assert ((partial | full) == mine.any((1, 3))).all() and (full == mine.all((1, 3))).all()
            full_blocks.append(full.sum())

    check()

    # Under a window, the work grows with the length and not with its square.
    tree = build_tree([np.zeros(16 * FLEX_BLOCK, int)], True, multiple=FLEX_BLOCK)
    split = ContextSplit(deal_in_turn(tree, 1, FLEX_BLOCK), 0, torch.device("cpu"))
    partial_counts, _, full_counts, *_ = block_tables(tree, split, 2 * FLEX_BLOCK)
    assert (partial_counts + full_counts).max() == 3
    return sum(full_blocks)


def test_the_tables_cover_the_dense_mask():
    assert ranks.on_ranks(1, _check_many) > 0
