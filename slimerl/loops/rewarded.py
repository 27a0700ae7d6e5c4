"""Picks the samples of a rollout that are trained, each with its reward as a number."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slimerl.algorithms.advantages import overlong_penalty
from slimerl.compat.train_data import samples_from
from slimerl.config.options import Config
from slimerl.data.sample import Sample, Status
from slimerl.errors import UsageError
from slimerl.plugins import hook


@dataclass(frozen=True)
class Rewarded:
    samples: list[Sample]
    raw: np.ndarray
    final: np.ndarray | None  # a plug-in's, in place of the group baseline


def rewarded(samples: list[Sample], config: Config, args: Namespace, context: int) -> Rewarded:
    """A sample that failed, or whose reward is missing or not finite, leaves the baseline and the loss."""
    samples = [sample for sample in samples if sample.status is not Status.FAILED]
    raw: Sequence[object]
    final: Sequence[object] | None = None
    if convert := hook(config.plugins.custom_convert_samples_to_train_data_path):
        scored = _scored(samples) if config.algorithm.uses_advantages else samples
        samples = samples_from(convert(args, scored), scored) if scored else []
        raw = final = [sample.reward for sample in samples]
    elif process := hook(config.plugins.custom_reward_post_process_path):
        samples = _scored(samples)
        raw, final = process(args, samples) if samples else ([], [])
        if not len(raw) == len(final) == len(samples):
            raise UsageError(
                f"--custom-reward-post-process-path must return two lists of {len(samples)} rewards"
            )
    elif config.algorithm.uses_advantages:
        raw = [sample.score(config.reward.reward_key) for sample in samples]
    else:
        raw = [0.0] * len(samples)

    limit = config.sampling.rollout_max_response_len or 0
    penalties = [
        overlong_penalty(
            s.response_length, min(limit, context - len(s.tokens) + s.response_length), config.algorithm
        )
        for s in samples
    ]
    shaped = np.array(raw, float) - penalties  # None becomes NaN
    given = shaped if final is None else np.array(final, float) - penalties
    valid = np.flatnonzero(np.isfinite(shaped) & np.isfinite(given))
    return Rewarded([samples[i] for i in valid], shaped[valid], None if final is None else given[valid])


def _scored(samples: list[Sample]) -> list[Sample]:
    """A plug-in's own group mean would spread one NaN over the whole group."""
    return [s for s in samples if isinstance(s.reward, dict) or s.score(None) is not None]
