"""Reads what slime's rollout functions return."""

from dataclasses import dataclass
from typing import Any

from slimerl.data.pending import name_group
from slimerl.types.errors import SlimerlError
from slimerl.types.sample import Group, Sample, Status


@dataclass
class RolloutFnTrainOutput:
    samples: list[Any]
    metrics: dict[str, float] | None = None


@dataclass
class RolloutFnEvalOutput:
    data: dict[str, dict[str, Any]]
    metrics: dict[str, float] | None = None


def training_groups(output: Any, path: str) -> tuple[list[Group], dict[str, float]]:
    """Each inner list is a group. In a flat list, group_index says so."""
    items = getattr(output, "samples", output)
    if not isinstance(items, list) or not items:
        raise SlimerlError(f"{path} must return a list of groups of samples, but returned {output!r:.80}")
    if all(isinstance(item, Sample) for item in items):
        by_index: dict[Any, Group] = {}
        for sample in items:
            by_index.setdefault(sample.group_index, []).append(sample)
        groups = list(by_index.values())
    else:
        groups = [_flat(item, path) for item in items if item]
        names = [{sample.group_index for sample in group} for group in groups]
        if any(len(each) > 1 or None in each for each in names) or len(set().union(*names)) < len(groups):
            for index, group in enumerate(groups):
                name_group(group, index)
    for sample in (sample for group in groups for sample in group):
        sample.status = Status(sample.status)
    return groups, dict(getattr(output, "metrics", None) or {})


def evaluation_groups(output: Any, group_size: int) -> tuple[dict[str, list[Group]], dict[str, float]]:
    sets, results = getattr(output, "data", output), {}
    if not isinstance(sets, dict) or not all(isinstance(d, dict) and "rewards" in d for d in sets.values()):
        raise SlimerlError(
            'an evaluation must return {name: {"rewards": [...]}}, '
            f"but the function (see --eval-function-path) returned {output!r:.80}"
        )
    for name, data in sets.items():
        samples = data.get("samples") or [Sample() for _ in data["rewards"]]
        if len(samples) != len(data["rewards"]):
            raise SlimerlError(f"the evaluation {name} has not one reward for each of its samples")
        groups: dict[int, Group] = {}
        for i, (sample, reward) in enumerate(zip(samples, data["rewards"], strict=True)):
            sample.reward, sample.status = reward, Status(sample.status)
            if data.get("truncated") and data["truncated"][i]:
                sample.status = Status.TRUNCATED
            group = i // group_size if sample.group_index is None else sample.group_index
            groups.setdefault(group, []).append(sample)
        results[name] = list(groups.values())
    return results, dict(getattr(output, "metrics", None) or {})


def evaluation_data(results: dict[str, list[Group]], reward_keys: dict[str, str | None]) -> dict[str, Any]:
    flat = {name: [sample for group in groups for sample in group] for name, groups in results.items()}
    return {
        name: {
            "rewards": [sample.score(reward_keys[name]) for sample in samples],
            "truncated": [sample.status is Status.TRUNCATED for sample in samples],
            "samples": samples,
        }
        for name, samples in flat.items()
    }


def _flat(item: Any, path: str) -> Group:
    if isinstance(item, list):
        return [sample for each in item for sample in _flat(each, path)]
    if not isinstance(item, Sample):
        raise SlimerlError(f"{path} returned a {type(item).__name__} where a Sample belongs")
    return [item]
