"""Computes the metrics of scored groups, under slime's names. A mean of nothing is left out."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean, median

from slimerl.config.options import TrackingOptions
from slimerl.types.batch import Metrics
from slimerl.types.sample import Group, Sample, Status, is_number

KEPT_GROUPS = 2
MAX_NAMES = 32  # of sources, and of reward parts, that get metrics of their own
EPISODE_MEANS = ("calls", "branches", "tool_errors", "unparsed_calls", "environment_time")
OF_EPISODES = (*EPISODE_MEANS, "prompt_tokens", "reused_tokens")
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
        self.columns: dict[str, list[float]] = defaultdict(list)  # by sample; an agent's episode is one
        self.episodes: dict[str, list[float]] = defaultdict(list)  # what only those have
        self.parts: dict[str, list[float]] = {}  # of dict rewards
        self.sources: dict[str, Summary] = {}
        self.examples: list[Group] = []  # those whose rewards differ most
        for group in groups:
            self.add(group)

    def add(self, group: Group) -> None:
        candidates = sorted(filter(None, [*self.examples, group]), key=lambda each: each[0].group_index or 0)
        self.examples = heapq.nlargest(KEPT_GROUPS, candidates, key=self._spread)
        self._count(group)
        if group and (source := _source(group[0])):
            name = source if source in self.sources or len(self.sources) < MAX_NAMES else "other"
            self.sources.setdefault(name, Summary(self.reward_key))._count(group)

    def _count(self, group: Group) -> None:
        self.rewards.append(trajectory_rewards(group, self.reward_key))
        for _, run in itertools.groupby(group, lambda x: x.rollout_id if x.episode else object()):
            sample = (pieces := list(run))[-1]
            row = {
                "response": sample.episode["sampled_tokens"] if sample.episode else sample.response_length,
                "trained": sum(piece.effective_response_length for piece in pieces),
                "total": len(sample.tokens),
                "cached": sum(piece.prefix_cache_info.cached_tokens for piece in pieces),
                "prompted": sum(piece.prefix_cache_info.total_prompt_tokens for piece in pieces),
                "failed": sample.status is Status.FAILED,
                "truncated": sample.status is Status.TRUNCATED,
                "invalid": sample.score(self.reward_key) is None,
                "rounds": _rounds(sample) if self._rounds else 0,
                "environment": sample.non_generation_time,
            }
            for name, value in row.items():
                self.columns[name].append(value)
            for name in OF_EPISODES if sample.episode and not row["failed"] else ():
                self.episodes[name].append((sample.episode or {})[name])
            for name, part in sample.reward.items() if isinstance(sample.reward, dict) else ():
                if is_number(part) and (name in self.parts or len(self.parts) < MAX_NAMES):
                    self.parts.setdefault(name, []).append(float(part))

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
    metrics.update(Counter(f"rollout/zero_std/count_{_reward_name(reward)}" for reward in _ties(summary)))
    metrics |= _signal("rollout", summary)
    if any(columns["environment"]):
        metrics |= {f"rollout/non_generation_time/{x}": f(columns["environment"]) for x, f in STATS.items()}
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
    metrics[f"{prefix}/invalid_rewards"] = sum(summary.columns["invalid"])
    for name, source in summary.sources.items():
        of_source, columns = f"{prefix}/source/{name}", source.columns
        metrics |= (
            {f"{of_source}/reward": fmean(itertools.chain(*source.rewards))} if any(source.rewards) else {}
        )
        metrics[f"{of_source}/groups"] = len(source.rewards)
        metrics[f"{of_source}/response_len"] = fmean(columns["trained"])
        metrics[f"{of_source}/truncated_ratio"] = fmean(columns["truncated"])
        metrics |= _signal(of_source, source) | _parts(of_source, source)
    if episodes := summary.episodes:
        metrics |= {f"{prefix}/episode/{name}": fmean(episodes[name]) for name in EPISODE_MEANS}
        metrics[f"{prefix}/episode/reused_ratio"] = sum(episodes["reused_tokens"]) / sum(
            episodes["prompt_tokens"]
        )
    return metrics | _parts(prefix, summary)


def _parts(prefix: str, summary: Summary) -> Metrics:
    return {f"{prefix}/reward/{name}": fmean(values) for name, values in summary.parts.items()}


def _ties(summary: Summary) -> list[float]:
    """The reward of each group that teaches nothing."""
    return [group[0] for group in summary.rewards if len(group) > 1 and min(group) == max(group)]


def _signal(prefix: str, summary: Summary) -> Metrics:
    compared = sum(len(group) > 1 for group in summary.rewards)
    return {f"{prefix}/zero_std_ratio": len(_ties(summary)) / compared} if compared else {}


def _source(sample: Sample) -> str | None:
    """Its set, or else what its metadata calls its source, in slime's word or in verl's."""
    metadata = sample.metadata or {}
    name = sample.source or metadata.get("source_name") or metadata.get("data_source")
    return f"{name!s:.80}" if name else None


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
    if sample.episode:
        return sample.episode["calls"]
    if "round_number" in sample.metadata:
        return sample.metadata["round_number"]
    return sum(trained for trained, _ in itertools.groupby(sample.loss_mask or [1], bool))
