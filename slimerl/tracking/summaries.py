"""Computes the metrics of scored groups, under slime's names. A mean of nothing is left out."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean, median

from slimerl.config.options import TrackingOptions
from slimerl.types.batch import Metrics
from slimerl.types.sample import Group, Sample, Status

KEPT_GROUPS = 2
STATS: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "median": median, "max": max, "min": min}
MULTI_TURN = {
    "raw_response_length/response_length": "response",
    "wo_obs_response_length/response_length": "trained",
    "multi_turn_metric/round_number": "rounds",
}


class Summary:
    """What the metrics need of a batch's groups, taken from each as it finishes. Its tokens can then go."""

    def __init__(self, reward_key: str | None, groups: Iterable[Group] = (), rounds: bool = False) -> None:
        self.reward_key, self._rounds = reward_key, rounds
        self.rewards: list[list[float]] = []  # by group and trajectory
        self.columns: dict[str, list[float]] = defaultdict(list)  # by sample
        self.examples: list[Group] = []  # those whose rewards differ most
        for group in groups:
            self.add(group)

    def add(self, group: Group) -> None:
        self.rewards.append(trajectory_rewards(group, self.reward_key))
        candidates = sorted(filter(None, [*self.examples, group]), key=lambda each: each[0].group_index or 0)
        self.examples = heapq.nlargest(KEPT_GROUPS, candidates, key=self._spread)
        for sample in group:
            row = {
                "response": sample.response_length,
                "trained": sample.effective_response_length,
                "total": len(sample.tokens),
                "cached": sample.prefix_cache_info.cached_tokens,
                "prompted": sample.prefix_cache_info.total_prompt_tokens,
                "failed": sample.status is Status.FAILED,
                "truncated": sample.status is Status.TRUNCATED,
                "invalid": sample.score(self.reward_key) is None,
                "rounds": _rounds(sample) if self._rounds else 0,
            }
            for name, value in row.items():
                self.columns[name].append(value)

    def _spread(self, group: Group) -> float:
        rewards = trajectory_rewards(group, self.reward_key) or [0.0]
        return max(rewards) - min(rewards)


def rollout_metrics(summary: Summary, options: TrackingOptions) -> Metrics:
    if not (columns := summary.columns):
        return {}
    metrics = _sample_metrics("rollout", "rollout/raw_reward", summary) | {
        "rollout/failed_samples": sum(columns["failed"]),
        "rollout/truncated": fmean(columns["truncated"]),
        "rollout/truncated_ratio": fmean(columns["truncated"]),
        "rollout/response_lengths": fmean(columns["response"]),
        "rollout/total_lengths": fmean(columns["total"]),
        "rollout/prefix_cache_hit_rate": sum(columns["cached"]) / (sum(columns["prompted"]) or math.inf),
        "rollout/avg_cached_tokens_per_sample": fmean(columns["cached"]),
    }
    tied = [group[0] for group in summary.rewards if len(group) > 1 and min(group) == max(group)]
    metrics.update(Counter(f"rollout/zero_std/count_{_reward_name(reward)}" for reward in tied))
    if options.log_passrate:
        metrics |= _pass_rates("passrate/", summary.rewards)
    for name, column in MULTI_TURN.items() if options.log_multi_turn else ():
        metrics |= {f"multi_turn/{name}_{x}": STATS[x](columns[column]) for x in ("mean", "max", "min")}
    return metrics


def eval_metrics(name: str, groups: list[Group], reward_key: str | None) -> Metrics:
    if not (summary := Summary(reward_key, groups)).columns:
        return {}
    metrics = _sample_metrics(f"eval/{name}", f"eval/{name}", summary)
    metrics[f"eval/{name}-truncated_ratio"] = fmean(summary.columns["truncated"])
    if any(len(group) > 1 for group in summary.rewards):
        metrics |= _pass_rates(f"eval/{name}-", summary.rewards)
    return metrics


def trajectory_rewards(group: Group, reward_key: str | None) -> list[float]:
    """One reward for each trajectory that has any: the mean over its pieces."""
    pieces = defaultdict(list)
    for position, sample in enumerate(group):
        if (score := sample.score(reward_key)) is not None:
            pieces[sample.rollout_id, position if sample.rollout_id is None else None].append(score)
    return [scores[0] if min(scores) == max(scores) else fmean(scores) for scores in pieces.values()]


def _sample_metrics(prefix: str, reward_name: str, summary: Summary) -> Metrics:
    metrics = {reward_name: fmean(itertools.chain(*summary.rewards))} if any(summary.rewards) else {}
    metrics |= {f"{prefix}/response_len/{name}": f(summary.columns["trained"]) for name, f in STATS.items()}
    return metrics | {f"{prefix}/invalid_rewards": sum(summary.columns["invalid"])}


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


def _rounds(sample: Sample) -> int:
    """What the plug-in counted, or else the stretches of trained tokens."""
    if "round_number" in sample.metadata:
        return sample.metadata["round_number"]
    return sum(trained for trained, _ in itertools.groupby(sample.loss_mask or [1], bool))
