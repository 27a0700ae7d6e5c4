"""Counts which token follows each short context, and guesses the next one from those counts.

A context is the last 1, 2, 3, 5 or 8 tokens, within one group, one response or the whole engine. Each of
those 15 has a lane. A context's hash picks one word of the table, which holds a leading token. The token
gains votes when it follows, loses one when it does not, and is replaced at none. The leaders of a text's
lanes are the candidates for its next token.

TP ranks must draft alike. So a launch either reads the table or writes it, and of two writers the larger
word wins. A stamp in the highest bits makes the newer word the larger.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimerl_sglang.speculation.chances import (
    LANES,
    NO_CANDIDATE,
    TALLIES,
    Regression,
    add_errors,
    chances_of,
    new_regression,
)
from slimerl_sglang.speculation.states import CONTEXT, GROUP_MASK, block_on

WIDTH = tl.constexpr(8)  # the most rows of one request: its last token, and its drafts
TEXT = tl.constexpr(CONTEXT.value + WIDTH.value)  # columns of a tile of text
LEVELS = tl.constexpr(255)  # a chance is rounded up to a multiple of 1 / LEVELS
CONTEXT_LENGTHS = (1, 2, 3, 5, 8)
SCOPES = (GROUP_MASK, -1, 0)  # the bits of an author that a lane hashes: of its group, all, and none
GROUP_LANES = tl.constexpr(len(CONTEXT_LENGTHS))  # they come first
USED_LANES = tl.constexpr(len(SCOPES) * len(CONTEXT_LENGTHS))
VOTES_FOR_A_HIT = tl.constexpr(3)  # so a leader stays if it follows a quarter of the time

# The fields of a word, from its lowest bit: visits (4 bits), votes (4), token (19), check (16), stamp (20).
VOTES_AT = tl.constexpr(4)
TOKEN_AT = tl.constexpr(8)
CHECK_AT = tl.constexpr(27)
STAMP_AT = tl.constexpr(43)
MOST_COUNT = tl.constexpr(2**4 - 1)
TOKEN_MASK = tl.constexpr(2**19 - 1)
CHECK_MASK = tl.constexpr(2**16 - 1)
STAMPS = 2**20
PLACE_BITS = tl.constexpr(23)  # 64 MiB


class Lookup(NamedTuple):
    """What a kernel needs to read the table."""

    words: Tensor
    factors: Tensor  # of each lane's hash
    scopes: Tensor  # of each lane


class Table:
    """What an engine has learnt of its text. It outlives weight updates, since the policy changes slowly."""

    def __init__(self, device: torch.device, vocab: int) -> None:
        self.words = torch.zeros(2**PLACE_BITS.value, dtype=torch.int64, device=device)
        self.stamp = 0
        self._vocab = vocab
        self._block = block_on(device)
        scopes = torch.zeros(LANES.value, dtype=torch.int64)
        scopes[: USED_LANES.value] = torch.tensor(SCOPES).repeat_interleave(len(CONTEXT_LENGTHS))
        self.lookup = Lookup(words=self.words, factors=_hash_factors().to(device), scopes=scopes.to(device))
        self.regression = new_regression(device)

    def learn(self, text: Tensor, positions: Tensor, authors: Tensor, is_prompt: bool) -> None:
        """Count the tokens at these positions of the flattened text, each for its author. -1 is skipped.

        A prompt counts only for its group, and tells nothing about the chances.
        """
        count = positions.numel()
        places, new_words = self.words.new_empty(2, count, LANES.value)
        _vote[(triton.cdiv(count, self._block),)](
            lookup=self.lookup,
            regression=self.regression,
            text=text,
            positions=positions,
            authors=authors,
            places=places,
            new_words=new_words,
            count=count,
            lanes_used=GROUP_LANES.value if is_prompt else USED_LANES.value,
            vocab=self._vocab,
            stamp=self._next_stamp(),
            block=self._block,
            num_warps=1,
        )
        _write[(triton.cdiv(places.numel(), 1024),)](
            words=self.words, places=places, new_words=new_words, count=places.numel(), block=1024
        )

    def _next_stamp(self) -> int:
        if self.stamp == STAMPS - 1:
            self.words &= 2**STAMP_AT.value - 1
            self.stamp = 0
        self.stamp += 1
        return self.stamp


def _hash_factors() -> Tensor:
    """Return each lane's factors: for the last token, the one before it and so on, and for the author."""
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**62, (LANES.value, CONTEXT.value + 1), generator=generator) * 2 + 1
    for lane, length in enumerate(CONTEXT_LENGTHS * len(SCOPES)):
        factors[lane, length : CONTEXT.value] = 0
    return factors


@triton.jit
def _find(lookup: Lookup, text: tl.tensor, end: tl.tensor, authors: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Look up the contexts that end before column `end` of a tile of text.

    Returns their places, their checks and their words, each [texts, LANES]. A word that belongs to another
    context is returned as 0.
    """
    lane_factors = lookup.factors + tl.arange(0, LANES) * (CONTEXT + 1)
    back = end - 1 - tl.arange(0, TEXT)
    inside = (back >= 0) & (back < CONTEXT)
    by_column = tl.load(lane_factors[:, None] + back[None, :], inside[None, :], 0)
    code = tl.sum((text[:, None, :] + 2) * by_column[None, :, :], 2)
    in_scope = authors[:, None] & tl.load(lookup.scopes + tl.arange(0, LANES))[None, :]
    code += in_scope * tl.load(lane_factors + CONTEXT)[None, :]
    places = (code >> (64 - PLACE_BITS)) & (2**PLACE_BITS - 1)
    checks = (code >> (48 - PLACE_BITS)) & CHECK_MASK
    found = tl.load(lookup.words + places, wanted, 0)
    return places, checks, tl.where((found >> CHECK_AT) & CHECK_MASK == checks, found, 0)


@triton.jit
def _evidence(words: tl.tensor) -> tl.tuple:
    """Return each word's leader, and its votes and visits as one tally."""
    leaders = tl.where(words == 0, NO_CANDIDATE, (words >> TOKEN_AT) & TOKEN_MASK)
    return leaders.to(tl.int32), (words & (TALLIES - 1)).to(tl.int32)


@triton.jit
def guess(
    lookup: Lookup,
    regression: Regression,
    text: tl.tensor,
    end: tl.tensor,
    authors: tl.tensor,
    wanted: tl.tensor,
) -> tl.tuple:
    """Return the likeliest token for column `end` of each of a tile of texts, and its chance."""
    lanes = tl.arange(0, LANES)[None, :]
    _, _, found = _find(lookup, text, end, authors, wanted[:, None] & (lanes < USED_LANES))
    leaders, tallies = _evidence(found)
    chances = chances_of(regression, leaders, tallies)
    best = tl.max(chances, 1)
    likeliest = tl.max(tl.where(chances == best[:, None], leaders, 0), 1)
    return tl.maximum(likeliest, 0).to(tl.int64), best


@triton.jit(do_not_specialize=["count", "lanes_used", "stamp"])
def _vote(
    lookup: Lookup,
    regression: Regression,
    text: tl.tensor,
    positions: tl.tensor,
    authors: tl.tensor,
    places: tl.tensor,  # [count, LANES]: where each new word goes, or -1
    new_words: tl.tensor,
    count: tl.tensor,
    lanes_used: tl.tensor,
    vocab: tl.tensor,
    stamp: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Compute what each of a token's contexts should hold, now that the token has followed it."""
    index = tl.program_id(0) * block + tl.arange(0, block)
    inside = index < count
    position = tl.load(positions + index, inside, -1)
    live = position >= 0
    columns = tl.arange(0, TEXT)[None, :]
    lanes = tl.arange(0, LANES)[None, :]
    before = tl.load(text + position[:, None] - CONTEXT + columns, live[:, None] & (columns < CONTEXT), 0)
    token = tl.load(text + position, live, -1)[:, None]
    wanted = (token >= 0) & (token < vocab) & (lanes < lanes_used)
    place, check, found = _find(lookup, before, CONTEXT, tl.load(authors + index, live, 0), wanted)
    leader, tally = _evidence(found)
    if lanes_used == USED_LANES:
        add_errors(regression, leader, tally, token)
    votes = ((found >> VOTES_AT) & MOST_COUNT) + tl.where(leader == token, VOTES_FOR_A_HIT, -1)
    leader = tl.where(votes > 0, leader, token)
    votes = tl.minimum(tl.maximum(votes, 1), MOST_COUNT)
    visits = tl.minimum((found & MOST_COUNT) + 1, MOST_COUNT)
    word = (
        stamp.to(tl.int64) << STAMP_AT | check << CHECK_AT | leader << TOKEN_AT | votes << VOTES_AT | visits
    )
    tl.store(places + index[:, None] * LANES + lanes, tl.where(wanted, place, -1), inside[:, None])
    tl.store(new_words + index[:, None] * LANES + lanes, word, inside[:, None])


@triton.jit(do_not_specialize=["count"])
def _write(
    words: tl.tensor, places: tl.tensor, new_words: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> None:
    index = tl.program_id(0) * block + tl.arange(0, block)
    place = tl.load(places + index, index < count, -1)
    tl.atomic_max(words + place, tl.load(new_words + index, place >= 0, 0), place >= 0, sem="relaxed")
