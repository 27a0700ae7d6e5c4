"""Compares the engines' log-probs with the trainer's, so that a wrong weight is loud."""

from collections import defaultdict

import numpy as np

from slimerl.batching.sequence import Sequence
from slimerl.data.sample import Sample
from slimerl.errors import SlimerlError

GAP = "train/train_rollout_logprob_abs_diff"


def differences(sequences: list[Sequence]) -> list[tuple[Sequence, np.ndarray]]:
    return [
        (s, np.abs(s.columns["log_probs"] - s.columns["rollout_log_probs"]))
        for s in sequences
        if len(s.targets) and {"log_probs", "rollout_log_probs"} <= s.columns.keys()
    ]


def gap_metric(sequences: list[Sequence]) -> dict[str, float]:
    """Averaged as the loss is, over the tokens that have both log-probs."""
    known = differences(sequences)
    weight = sum(s.weight * len(gap) for s, gap in known)
    return {GAP: float(sum(s.weight * gap.sum() for s, gap in known) / weight)} if known else {}


def current_targets(sequence: Sequence, sample: Sample, version: int) -> np.ndarray:
    """Which of its loss tokens the weights that the trainer has now sampled, with a recorded log-prob."""
    if len(sample.token_versions) != sample.response_length or "rollout_log_probs" not in sequence.columns:
        return np.zeros(len(sequence.targets), bool)
    return np.asarray(sample.token_versions)[sequence.response_targets] == version


def check_gap(sequences: list[Sequence], samples: list[Sample], version: int, limit: float) -> int:
    """Each engine is judged alone, on its current tokens. Returns how many tokens were judged."""
    by_engine = defaultdict(list)
    for sequence, gap in differences(sequences):
        sample = samples[sequence.index]
        by_engine[sample.engine or "an engine"].append(gap[current_targets(sequence, sample, version)])
    for engine, gaps in by_engine.items():
        gap = np.concatenate(gaps)
        if len(gap) and not gap.mean() <= limit:
            raise SlimerlError(
                f"{engine} and the trainer disagree: their log-prob gap ({GAP}) is {gap.mean():.4g} over "
                f"{len(gap)} tokens of rollout {version}, above --max-logprob-gap {limit}. The engine most "
                "likely has wrong weights, so nothing of this rollout is saved. --check-weight-update-equal "
                "tests the transport; a plug-in that samples at another temperature has the same effect."
            )
    return sum(len(gap) for gaps in by_engine.values() for gap in gaps)
