"""Divides a rollout into optimizer steps, and fixes the loss weights before any further split."""

from collections import Counter
from dataclasses import dataclass

from slimerl.config.options.training import AlgorithmOptions
from slimerl.types.batch import Sequence


@dataclass(frozen=True)
class StepBatch:
    sequences: list[Sequence]
    trajectories: int
    normalizer: int  # what the step's summed loss is divided by: trajectories, or loss tokens


def divide(sequences: list[Sequence], steps: int, options: AlgorithmOptions) -> list[StepBatch]:
    """Trajectories stay whole and in order. Sets each sequence's weight."""
    order = {trajectory: i for i, trajectory in enumerate(dict.fromkeys(s.trajectory for s in sequences))}
    parts: list[list[Sequence]] = [[] for _ in range(steps)]
    for sequence in sequences:
        parts[order[sequence.trajectory] * steps // len(order)].append(sequence)
    return [_weigh(part, options) for part in parts]


def _weigh(sequences: list[Sequence], options: AlgorithmOptions) -> StepBatch:
    lengths: Counter[int] = Counter()
    for sequence in sequences:
        lengths[sequence.trajectory] += len(sequence.targets)
    per_token = options.calculate_per_token_loss
    normalizer = max(1, lengths.total() if per_token else len(lengths))
    for sequence in sequences:
        length = 1 if per_token else options.loss_normalizer_length or max(1, lengths[sequence.trajectory])
        sequence.weight = 1 / (normalizer * length)
    return StepBatch(sequences, len(lengths), normalizer)
