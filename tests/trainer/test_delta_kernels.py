"""The kernels of delta nets and Mamba-2 equal plain torch in Triton's interpreter, and fit each card."""

import pytest

from testkit import ranks
from tests.trainer import recurrence

SHARED_MEMORY_KIB = {89: 99, 90: 227, 100: 227}  # by compute capability: one for each kind of tensor core


@pytest.mark.parametrize(("heads", "dim", "length"), [(2, 6, 0.5), (1, 8, None)])
def test_the_convolution_reads_ancestors_across_forks(interpreted, heads, dim, length):
    distances = interpreted(recurrence.convolution, recurrence.forest(), heads, dim, length)
    assert distances == pytest.approx([0] * 3, abs=1e-6)


def test_the_rule_hands_states_down_and_their_gradients_up(interpreted):
    assert interpreted(recurrence.rule, recurrence.forest(), 1, 2, 8, 6) == pytest.approx([0] * 6, abs=1e-5)


@pytest.mark.slow
def test_heads_that_several_programs_share(interpreted):
    assert interpreted(recurrence.rule, recurrence.forest(), 2, 2, 40, 40) == pytest.approx([0] * 6, abs=1e-5)


@pytest.mark.slow
def test_keys_that_are_nearly_equal_and_heads_that_forget_never_or_at_once(interpreted):
    distances = interpreted(recurrence.rule, recurrence.forest(), 1, 3, 8, 6, rates=(1e-6, 30), alike=30)
    assert distances == pytest.approx([0] * 6, abs=1e-4)


def test_the_convolution_with_a_bias(interpreted):
    distances = interpreted(recurrence.biased_convolution, recurrence.forest(), 1, 6)
    assert distances == pytest.approx([0] * 4, abs=1e-6)


def test_mambas_scan_hands_states_down_and_their_gradients_up(interpreted):
    assert interpreted(recurrence.scan, recurrence.forest(), 1, 2, 8, 6) == pytest.approx([0] * 7, abs=1e-5)


@pytest.mark.slow
def test_mambas_groups_of_wide_heads_that_forget_never_or_at_once(interpreted):
    distances = interpreted(recurrence.scan, recurrence.one_sample(128), 2, 4, 40, 40, rates=(1e-6, 30))
    assert distances == pytest.approx([0] * 7, abs=1e-4)


def _shared_memory(capability):
    from tests.trainer import absent_card

    with absent_card.compiling_for(capability) as kernels:
        absent_card.delta_net()
        absent_card.mamba()
        absent_card.experts()
    return {kernel.name: kernel.metadata.shared for kernel in kernels}


@pytest.mark.e2e
@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_the_kernels_of_recurrences_and_of_experts_fit_the_card(capability):
    needs = ranks.on_ranks(1, _shared_memory, capability)
    assert len(needs) == 16
    assert 0 < max(needs.values()) <= SHARED_MEMORY_KIB[capability] * 1024
