"""The kernels of a decode step of few rows, in Triton's interpreter."""

import pytest

from tests.engine import few_rows


@pytest.mark.parametrize(("rows", "hidden", "width"), [(1, 48, 16), (19, 144, 400)])
def test_norms_and_products_whose_sizes_fill_no_tile(interpreted, rows, hidden, width):
    assert max(interpreted(few_rows.mlp, rows, hidden, width)) < 1e-5


@pytest.mark.parametrize(("per_kv", "size", "normed"), [(2, 128, True), (7, 64, False)])
def test_heads_are_finished_and_only_their_slots_are_written(interpreted, per_kv, size, normed):
    assert max(interpreted(few_rows.heads, per_kv, size, normed)) < 1e-5
