"""Converts between our batch and slime's "train dict", for the two hooks that make or edit one."""

from typing import Any

import numpy as np

from slimerl.types.batch import RolloutBatch, Sequence
from slimerl.types.errors import UsageError
from slimerl.types.sample import Sample

SAMPLE_FIELDS = {
    "tokens": "tokens",
    "response_lengths": "response_length",
    "loss_masks": "loss_mask",
    "rewards": "reward",
    "sample_indices": "index",
    "rollout_ids": "rollout_id",
    "rollout_log_probs": "rollout_log_probs",
    "teacher_log_probs": "teacher_log_probs",
    "rollout_routed_experts": "rollout_routed_experts",
}


def samples_from(data: dict[str, Any], originals: list[Sample]) -> list[Sample]:
    """Their rewards are final. Groups and weight versions carry over by sample_indices."""
    if missing := {"tokens", "response_lengths", "rewards"} - data.keys():
        raise UsageError(f"--custom-convert-samples-to-train-data-path returned no {sorted(missing)}")
    by_index, samples = {sample.index: sample for sample in originals}, []
    columns = {field: data[key] for key, field in SAMPLE_FIELDS.items() if data.get(key) is not None}
    for i in range(len(data["tokens"])):
        sample = Sample(**{field: column[i] for field, column in columns.items()})
        original = by_index.get(sample.index) if sample.index is not None else None
        sample.group_index = original.group_index if original else 0
        if original and original.response_length == sample.response_length:
            sample.token_versions, sample.engine = original.token_versions, original.engine
        samples.append(sample)
    return samples


def as_train_dict(batch: RolloutBatch, rewards: np.ndarray) -> dict[str, Any]:
    import torch  # a run with no trainer does without it

    sequences = batch.sequences
    trajectories = {name: i for i, name in enumerate(dict.fromkeys(s.trajectory for s in sequences))}

    def over_response(sequence: Sequence, values: Any, dtype: type = np.float32) -> torch.Tensor:
        whole: np.ndarray = np.zeros(sequence.response_length, dtype)
        whole[sequence.response_targets] = values
        return torch.from_numpy(whole)

    data: dict[str, Any] = {
        "tokens": [torch.tensor(s.tokens, dtype=torch.long) for s in sequences],
        "total_lengths": [len(s.tokens) for s in sequences],
        "response_lengths": [s.response_length for s in sequences],
        "loss_masks": [over_response(s, 1, np.int32) for s in sequences],
        "raw_reward": list(batch.rewards),
        "rewards": rewards.tolist(),
        "truncated": list(map(int, batch.truncated)),
        "sample_indices": list(batch.sample_indices),
        "rollout_ids": [trajectories[s.trajectory] for s in sequences],
    }
    for name in set.intersection(*(set(s.columns) for s in sequences)):
        data[name] = [over_response(s, s.columns[name]) for s in sequences]
    return data


def take_edits(data: dict[str, Any], sequences: list[Sequence]) -> None:
    for i, sequence in enumerate(sequences):
        places, mask = sequence.response_targets, np.asarray(data["loss_masks"][i]) != 0
        kept = mask[places]
        if mask.sum() != kept.sum():
            raise UsageError(
                "--rollout-data-postprocess-path may clear entries of loss_masks, but not set any"
            )
        for name in sequence.columns.keys() | {"advantages", "returns"}:
            if data.get(name) is not None:
                sequence.columns[name] = np.asarray(data[name][i], np.float32)[places]
        sequence.columns = {name: column[kept] for name, column in sequence.columns.items()}
        sequence.targets = sequence.targets[kept]
