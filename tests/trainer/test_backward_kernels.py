"""The trainer's backward kernels in Triton's interpreter."""

import pytest

from tests.trainer import backward


@pytest.mark.parametrize(("rows", "width"), [(1, 48), (5, 1100)])
def test_a_norm_and_swiglu(interpreted, rows, width):
    assert interpreted(backward.norm_and_swiglu, rows, width) == pytest.approx([0] * 5, abs=1e-6)


def test_gelu_and_capped_logits(interpreted):
    assert interpreted(backward.gelu, 5, 1100) == pytest.approx([0] * 5, abs=1e-6)
    assert interpreted(backward.capped_logits, 5, 300) == pytest.approx([0] * 2, abs=1e-5)


@pytest.mark.parametrize(("counts", "hidden", "width"), [([3, 0, 70, 1], 136, 24), ([0, 2], 16, 1100)])
def test_experts(interpreted, counts, hidden, width):
    assert interpreted(backward.experts, counts, hidden, width) == pytest.approx([0] * 5, abs=1e-6)


@pytest.mark.parametrize(("groups", "per_kv"), [(1, 2), (3, 5)])
def test_normed_heads(interpreted, groups, per_kv):
    assert interpreted(backward.heads, 4, groups, per_kv, 16) == pytest.approx([0] * 2, abs=1e-6)
