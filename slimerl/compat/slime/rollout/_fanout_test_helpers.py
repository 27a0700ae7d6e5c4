"""Stand-ins for the hooks of slime's test of trajectories that have several pieces."""

import copy
import os
import statistics
from collections import defaultdict
from typing import Any

from slimerl.types.sample import Sample

from .sglang_rollout import generate

MOST_PIECES = 3
COUNTER_VARIABLE = "SLIME_FANOUT_TEST_COUNTER_FILE"  # slime's test counts the lines of this file


async def compact_generate(args: Any, sample: Sample, sampling_params: dict[str, Any]) -> list[Sample]:
    """Generate one response, and return one, two or three copies of it by the sample's index."""
    assert sample.index is not None
    if counter := os.environ.get(COUNTER_VARIABLE):
        with open(counter, "a") as file:
            print(sample.index, file=file)
    finished = await generate(args, sample, sampling_params)
    finished.rollout_id = sample.index
    return [copy.deepcopy(finished) for _ in range(1 + sample.index % MOST_PIECES)]


def grpo_normalize_by_group_index(args: Any, samples: list[Sample]) -> tuple[list[float], list[float]]:
    """Return the rewards, and GRPO's advantages with each piece counted in its prompt's baseline."""
    rewards = [sample.get_reward_value(args) for sample in samples]
    groups = defaultdict(list)
    for sample, reward in zip(samples, rewards, strict=True):
        groups[sample.group_index].append(reward)

    advantages = []
    for sample, reward in zip(samples, rewards, strict=True):
        group = groups[sample.group_index]
        advantage = reward - statistics.fmean(group)
        if args.grpo_std_normalization and len(group) > 1:
            advantage /= statistics.stdev(group) + 1e-6
        advantages.append(advantage)
    return rewards, advantages
