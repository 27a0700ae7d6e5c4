"""Sampling seeds that do not depend on the order in which requests arrive."""

from collections import Counter
from collections.abc import Sequence


def seed_of(*numbers: int) -> int:
    return hash(numbers) % 2**30  # Python hashes numbers alike in every process


class Seeds:
    """Gives each request one that follows from its tokens, and from how often they were asked before."""

    def __init__(self, *base: int) -> None:
        self.base, self._asked = base, Counter[int]()

    def __call__(self, tokens: Sequence[int]) -> int:
        self._asked[key := hash(tuple(tokens))] += 1
        return seed_of(*self.base, key, self._asked[key])
