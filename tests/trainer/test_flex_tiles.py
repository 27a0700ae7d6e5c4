"""Flex attention's tiles fit the shared memory of each generation of card, at each size of head."""

import pytest

from testkit import ranks

pytestmark = pytest.mark.e2e  # it imports Megatron

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # by compute capability
HEADS = [(64, 64), (128, 128), (192, 128), (256, 256)]  # the sizes of a key and of a value
ONCE_TOO_LARGE = (89, (256, 256))


def cases():
    for capability in (89, 90):  # one card for each set of tiles
        yield pytest.param(capability, 512, 512, marks=pytest.mark.slow)
    for capability in (80, 89, 100, 120):
        for head in HEADS:
            marks = [] if (capability, head) == ONCE_TOO_LARGE else [pytest.mark.slow]
            yield pytest.param(capability, *head, marks=marks)


def _compile(capability, key_dim, value_dim):
    from tests.trainer import flex_kernels

    return flex_kernels.shared_memory(capability, SHARED_MEMORY_KIB[capability] * 1024, key_dim, value_dim)


@pytest.mark.parametrize(("capability", "key_dim", "value_dim"), list(cases()))
def test_the_kernels_fit_the_card(capability, key_dim, value_dim):
    forward, backward = ranks.on_ranks(1, _compile, capability, key_dim, value_dim)
    print(f"{forward=} {backward=}")
    assert 0 < forward <= SHARED_MEMORY_KIB[capability] * 1024
    assert 0 < backward <= SHARED_MEMORY_KIB[capability] * 1024
