"""Compares the engines' log-probs with the trainer's, so that a wrong weight is loud."""

from collections import Counter, defaultdict

import numpy as np

from slimerl.types.batch import Metrics, RolloutBatch, Sequence
from slimerl.types.errors import SlimerlError

GAP = "train/train_rollout_logprob_abs_diff"


def gap_metric(sequences: list[Sequence]) -> Metrics:
    """Averaged as the loss is, over the tokens that have both log-probs."""
    known = list(filter(_has_both, sequences))
    weight = sum(s.weight * len(s.targets) for s in known)
    return {GAP: float(sum(s.weight * _gaps(s).sum() for s in known) / weight)} if known else {}


def current_targets(batch: RolloutBatch, sequence: Sequence) -> np.ndarray:
    """Which of its loss tokens the weights that the trainer has now sampled, with a recorded log-prob."""
    versions = batch.versions[sequence.index]
    if not len(versions) or "rollout_log_probs" not in sequence.columns:
        return np.zeros(len(sequence.targets), bool)
    return versions[sequence.response_targets] == batch.rollout_id


def check_gap(batch: RolloutBatch, limit: float) -> int:
    """Each engine is judged alone, on its current tokens. Returns how many tokens were judged."""
    sums, counts = defaultdict[str, float](float), Counter[str]()
    for sequence in filter(_has_both, batch.sequences):
        engine, gaps = (
            batch.engines[sequence.index] or "an engine",
            _gaps(sequence)[current_targets(batch, sequence)],
        )
        sums[engine] += float(gaps.sum())
        counts[engine] += len(gaps)
    for engine, count in counts.items():
        if count and not (gap := sums[engine] / count) <= limit:
            raise SlimerlError(
                f"{engine} and the trainer disagree: their log-prob gap ({GAP}) is {gap:.4g} over {count} "
                f"tokens of rollout {batch.rollout_id}, above --max-logprob-gap {limit}. The engine most "
                "likely has wrong weights, so nothing of this rollout is saved. --check-weight-update-equal "
                "tests the transport; a plug-in that samples at another temperature has the same effect."
            )
    return counts.total()


def _has_both(sequence: Sequence) -> bool:
    return len(sequence.targets) > 0 and {"log_probs", "rollout_log_probs"} <= sequence.columns.keys()


def _gaps(sequence: Sequence) -> np.ndarray:
    return np.abs(sequence.columns["log_probs"] - sequence.columns["rollout_log_probs"])
