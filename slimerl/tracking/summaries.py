"""Metrics of a batch of scored groups, under slime's names. A mean of nothing is left out."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, median

from slimerl.config.options import TrackingOptions
from slimerl.data.sample import Group, Sample, Status


def rollout_metrics(
    groups: list[Group], reward_key: str | None, options: TrackingOptions
) -> dict[str, float]:
    samples = [sample for group in groups for sample in group]
    if not samples:
        return {}
    rewards = [trajectory_rewards(group, reward_key) for group in groups]
    cached = sum(sample.prefix_cache_info.cached_tokens for sample in samples)
    prompted = sum(sample.prefix_cache_info.total_prompt_tokens for sample in samples)
    metrics = _mean_reward("rollout/raw_reward", rewards) | _sample_metrics("rollout", samples, reward_key)
    metrics |= {
        "rollout/failed_samples": sum(sample.status is Status.FAILED for sample in samples),
        "rollout/truncated": _truncated_ratio(samples),
        "rollout/truncated_ratio": _truncated_ratio(samples),
        "rollout/response_lengths": fmean(sample.response_length for sample in samples),
        "rollout/total_lengths": fmean(len(sample.tokens) for sample in samples),
        "rollout/prefix_cache_hit_rate": cached / prompted if prompted else 0.0,
        "rollout/avg_cached_tokens_per_sample": cached / len(samples),
    }
    tied = [group[0] for group in rewards if len(group) > 1 and min(group) == max(group)]
    metrics.update(Counter(f"rollout/zero_std/count_{_reward_name(reward)}" for reward in tied))
    if options.log_passrate:
        metrics |= _pass_rates("passrate/", rewards)
    if options.log_multi_turn:
        metrics |= _multi_turn(samples)
    return metrics


def eval_metrics(name: str, groups: list[Group], reward_key: str | None) -> dict[str, float]:
    samples = [sample for group in groups for sample in group]
    if not samples:
        return {}
    rewards = [trajectory_rewards(group, reward_key) for group in groups]
    metrics = _mean_reward(f"eval/{name}", rewards) | _sample_metrics(f"eval/{name}", samples, reward_key)
    metrics[f"eval/{name}-truncated_ratio"] = _truncated_ratio(samples)
    if any(len(group) > 1 for group in rewards):
        metrics |= _pass_rates(f"eval/{name}-", rewards)
    return metrics


def trajectory_rewards(group: Group, reward_key: str | None) -> list[float]:
    """One reward for each trajectory that has any: the mean over its pieces."""
    pieces = defaultdict(list)
    for position, sample in enumerate(group):
        if (score := sample.score(reward_key)) is not None:
            pieces[sample.rollout_id, position if sample.rollout_id is None else None].append(score)
    return [scores[0] if min(scores) == max(scores) else fmean(scores) for scores in pieces.values()]


def _mean_reward(name: str, rewards: list[list[float]]) -> dict[str, float]:
    return {name: fmean(itertools.chain(*rewards))} if any(rewards) else {}


def _sample_metrics(prefix: str, samples: list[Sample], reward_key: str | None) -> dict[str, float]:
    lengths = [sample.effective_response_length for sample in samples]
    return {
        f"{prefix}/response_len/mean": fmean(lengths),
        f"{prefix}/response_len/median": median(lengths),
        f"{prefix}/response_len/max": max(lengths),
        f"{prefix}/response_len/min": min(lengths),
        f"{prefix}/invalid_rewards": sum(sample.score(reward_key) is None for sample in samples),
    }


def _truncated_ratio(samples: list[Sample]) -> float:
    return fmean(sample.status is Status.TRUNCATED for sample in samples)


def _reward_name(reward: float) -> str:
    """At most 42 names, so that a continuous reward cannot add a metric for each of its values."""
    rounded = round(reward, 1) + 0.0  # no "-0.0"
    return str(rounded) if abs(rounded) <= 2 else "other"


def _pass_rates(prefix: str, rewards: list[list[float]]) -> dict[str, float]:
    """The chance that k of a group's n trajectories include a pass, over the groups that have k."""
    tallies = Counter((len(group), group.count(1.0)) for group in rewards)
    rates = {}
    for power in range(max(map(len, rewards)).bit_length()):
        k = 2**power
        usable = {(n, passes): times for (n, passes), times in tallies.items() if n >= k}
        chances = [1 - math.comb(n - passes, k) / math.comb(n, k) for n, passes in usable]
        rates[f"{prefix}pass@{k}"] = fmean(chances, list(usable.values()))
    return rates


def _multi_turn(samples: list[Sample]) -> dict[str, float]:
    series: dict[str, Sequence[float]] = {
        "raw_response_length/response_length": [sample.response_length for sample in samples],
        "wo_obs_response_length/response_length": [sample.effective_response_length for sample in samples],
        "multi_turn_metric/round_number": [_rounds(sample) for sample in samples],
    }
    return {
        f"multi_turn/{name}_{stat}": value
        for name, values in series.items()
        for stat, value in (("mean", fmean(values)), ("max", max(values)), ("min", min(values)))
    }


def _rounds(sample: Sample) -> int:
    """What the plug-in counted, or else the stretches of trained tokens."""
    if "round_number" in sample.metadata:
        return sample.metadata["round_number"]
    return sum(trained for trained, _ in itertools.groupby(sample.loss_mask or [1], bool))
