"""From rewards to advantages. docs/algorithms.md has the formulas and the papers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from slimerl.config.options.training import AlgorithmOptions

type Array = np.ndarray


@dataclass(frozen=True)
class Trajectory:
    """Over its loss tokens only, so a tool's output is neither discounted nor valued."""

    reward: float  # after the baseline
    penalty: Array  # [tokens]: KL in the reward
    values: Array | None = None  # [tokens]


def centred(rewards: Array, options: AlgorithmOptions) -> Array:
    return rewards - rewards.mean()


def standardised(rewards: Array, options: AlgorithmOptions) -> Array:
    scale = 1.0 if options.disable_grpo_std_normalization else rewards.std(ddof=1) + 1e-6
    return centred(rewards, options) / scale


def leave_one_out(rewards: Array, options: AlgorithmOptions) -> Array:
    return centred(rewards, options) * len(rewards) / (len(rewards) - 1)


def outcome(trajectory: Trajectory, options: AlgorithmOptions) -> tuple[Array, Array]:
    returns = np.full(len(trajectory.penalty), trajectory.reward)
    return returns, returns


def discounted(trajectory: Trajectory, options: AlgorithmOptions) -> tuple[Array, Array]:
    returns = _suffix_sums(_token_rewards(trajectory), options.gamma)
    return returns, returns


def gae(trajectory: Trajectory, options: AlgorithmOptions) -> tuple[Array, Array]:
    values = trajectory.values
    assert values is not None
    errors = _token_rewards(trajectory) + options.gamma * np.append(values[1:], 0.0) - values
    advantages = _suffix_sums(errors, options.gamma * options.lambd)
    return advantages, advantages + values


@dataclass(frozen=True)
class Estimator:
    baseline: Callable[[Array, AlgorithmOptions], Array] | None  # over a group's rewards
    credit: Callable[[Trajectory, AlgorithmOptions], tuple[Array, Array]]  # advantages and returns
    whiten: bool = False


ESTIMATORS = {
    "grpo": Estimator(standardised, outcome),
    "gspo": Estimator(standardised, outcome),
    "cispo": Estimator(standardised, outcome),
    "rloo": Estimator(leave_one_out, outcome),
    "reinforce_plus_plus": Estimator(None, discounted, whiten=True),
    "reinforce_plus_plus_baseline": Estimator(centred, discounted, whiten=True),
    "ppo": Estimator(None, gae),
}


def subtract_baselines(rewards: Array, groups: list[int], options: AlgorithmOptions) -> Array:
    """One reward and one group id for each trajectory. A group of equal rewards gets exact zeros."""
    baseline = ESTIMATORS[options.advantage_estimator].baseline
    if baseline is None or options.disable_rewards_normalization:
        return rewards
    members = defaultdict(list)
    for i, group in enumerate(groups):
        members[group].append(i)
    result = np.zeros(len(rewards))
    for group_members in members.values():
        if np.ptp(rewards[group_members]) > 0:
            result[group_members] = baseline(rewards[group_members], options)
    return result


def whiten(advantages: list[Array]) -> list[Array]:
    flat = np.concatenate([np.empty(0), *advantages])
    if len(flat) < 2 or np.ptp(flat) == 0:
        return [np.zeros_like(each) for each in advantages]
    mean, scale = flat.mean(), np.sqrt(flat.var(ddof=1) + 1e-8)
    return [(each - mean) / scale for each in advantages]


def overlong_penalty(length: int, limit: int, options: AlgorithmOptions) -> float:
    buffer = options.overlong_buffer_len
    return options.overlong_penalty * min(max(length - (limit - buffer), 0) / buffer, 1.0) if buffer else 0.0


def _token_rewards(trajectory: Trajectory) -> Array:
    rewards = -trajectory.penalty.astype(np.float64)
    rewards[-1:] += trajectory.reward
    return rewards


def _suffix_sums(values: Array, decay: float) -> Array:
    if decay == 1:
        return values[::-1].cumsum()[::-1].copy()
    sums, total = values.tolist(), 0.0
    for i in reversed(range(len(sums))):
        sums[i] = total = sums[i] + decay * total
    return np.array(sums)
