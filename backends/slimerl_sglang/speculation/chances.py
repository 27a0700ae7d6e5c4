"""Learns the chance that a candidate is the next token, by logistic regression on the engine's own text.

Each lane of the table names a candidate, and has a tally of votes and visits. A candidate's logit is a sum
with one weight from every lane. That weight is chosen by the lane's tally, and by whether the lane names the
candidate. So the chances fit any model and temperature, and go to nothing for text that never repeats.

TP ranks must learn alike. So errors are summed as integers, and the weights change in a launch of their own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LANES = tl.constexpr(16)
TALLIES = tl.constexpr(256)  # an empty lane has the tally 0
NO_CANDIDATE = tl.constexpr(-1)
# Until it has learnt better, a candidate is the likelier the more lanes name it.
BASE_LOGIT = tl.constexpr(-3.0)
FIRST_WEIGHT = 0.4
ERROR_UNITS = tl.constexpr(256)  # in an error of 1
RATE = tl.constexpr(0.5)  # all lanes move at once, and at a rate above 8 / LANES they could overshoot
DAMPING = tl.constexpr(32)  # trials; it shortens the step of a weight that has had few
BLOCK = 1024


class Regression(NamedTuple):
    """Each tensor is [LANES, TALLIES, 2]: for the candidates of other lanes, and for the lane's own."""

    weights: Tensor
    errors: Tensor  # summed since the last step
    trials: Tensor


def new_regression(device: torch.device) -> Regression:
    """Return a regression that has seen no text."""
    weights = torch.zeros(LANES.value, TALLIES.value, 2, device=device)
    weights[:, :, 1] = FIRST_WEIGHT
    errors = torch.zeros_like(weights, dtype=torch.int32)
    return Regression(weights=weights, errors=errors, trials=torch.zeros_like(errors))


def take_step(regression: Regression) -> None:
    """Move each weight by its mean error since the last step."""
    _step[(regression.weights.numel() // BLOCK,)](regression=regression, block=BLOCK)


@triton.jit
def _cells(tallies: tl.tensor) -> tl.tensor:
    return (tl.arange(0, LANES)[None, :] * TALLIES + tallies) * 2


@triton.jit
def chances_of(regression: Regression, candidates: tl.tensor, tallies: tl.tensor) -> tl.tensor:
    """Return the chance of each lane's candidate. All three tiles are [texts, LANES]."""
    unnamed = tl.load(regression.weights + _cells(tallies))
    named = tl.load(regression.weights + _cells(tallies) + 1)
    same = candidates[:, :, None] == candidates[:, None, :]
    logits = BASE_LOGIT + tl.sum(tl.where(same, named[:, None, :], unnamed[:, None, :]), 2)
    return tl.where(candidates == NO_CANDIDATE, 0.0, tl.sigmoid(logits))


@triton.jit
def add_errors(regression: Regression, candidates: tl.tensor, tallies: tl.tensor, tokens: tl.tensor) -> None:
    """Score the candidates against the `tokens` that came, which are [texts, 1]."""
    is_there = candidates != NO_CANDIDATE
    missed_by = (candidates == tokens).to(tl.float32) - chances_of(regression, candidates, tallies)
    errors = tl.where(is_there, tl.floor(missed_by * ERROR_UNITS + 0.5), 0.0).to(tl.int32)
    trials = is_there.to(tl.int32)

    # A candidate is one trial, however many lanes name it.
    lanes = tl.arange(0, LANES)
    same = candidates[:, :, None] == candidates[:, None, :]
    is_first = tl.min(tl.where(same, lanes[None, None, :], LANES), 2) == lanes[None, :]
    other_errors = tl.sum(tl.where(is_first, errors, 0), 1)[:, None] - errors
    other_trials = tl.sum(tl.where(is_first, trials, 0), 1)[:, None] - trials

    cells = _cells(tallies)
    tl.atomic_add(regression.errors + cells, other_errors, other_trials > 0, sem="relaxed")
    tl.atomic_add(regression.trials + cells, other_trials, other_trials > 0, sem="relaxed")
    tl.atomic_add(regression.errors + cells + 1, errors, is_there, sem="relaxed")
    tl.atomic_add(regression.trials + cells + 1, trials, is_there, sem="relaxed")


@triton.jit
def _step(regression: Regression, block: tl.constexpr) -> None:
    cells = tl.program_id(0) * block + tl.arange(0, block)
    errors = tl.load(regression.errors + cells).to(tl.float32) / ERROR_UNITS
    trials = tl.load(regression.trials + cells)
    weights = tl.load(regression.weights + cells)
    tl.store(regression.weights + cells, weights + RATE * errors / (trials + DAMPING))
    tl.store(regression.errors + cells, 0)
    tl.store(regression.trials + cells, 0)
