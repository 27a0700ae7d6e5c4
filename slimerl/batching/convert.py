"""From samples to sequences. What a plug-in or a dump got wrong is refused here, by name."""

import numpy as np

from slimerl.batching.sequence import Sequence
from slimerl.config.architecture import Architecture
from slimerl.data.sample import Sample
from slimerl.errors import UsageError


def to_sequences(samples: list[Sample], model: Architecture, needed: dict[str, str]) -> list[Sequence]:
    """`needed` maps the optional fields that each sample must have to the flag that asks for them."""
    trajectories: dict[object, int] = {}
    sequences = []
    for i, sample in enumerate(samples):
        key = i if sample.rollout_id is None else (sample.group_index, sample.rollout_id)
        try:
            sequences.append(
                _convert(sample, i, trajectories.setdefault(key, len(trajectories)), model, needed)
            )
        except ValueError as error:
            raise UsageError(f"sample {i if sample.index is None else sample.index}: {error}") from None
    return sequences


def _convert(
    sample: Sample, index: int, trajectory: int, model: Architecture, needed: dict[str, str]
) -> Sequence:
    tokens, length = np.asarray(sample.tokens, np.int64), sample.response_length
    if sample.group_index is None:
        raise ValueError("it has no group_index, and groups are never guessed from position")
    if sample.multimodal_train_inputs is not None:
        raise ValueError("multimodal_train_inputs is not supported")
    if length and not 0 < length < len(tokens):
        raise ValueError(f"response_length {length} leaves no prompt among its {len(tokens)} tokens")
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < model.vocab:
        raise ValueError(f"it has token ids outside the model's vocabulary of {model.vocab}")

    def over_response(name: str) -> np.ndarray:
        values = np.asarray(getattr(sample, name), np.float32)
        if values.shape != (length,):
            raise ValueError(f"{name} has {values.size} entries for a response of {length} tokens")
        return values

    mask = np.ones(length) if sample.loss_mask is None else over_response("loss_mask")
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("loss_mask may hold only 0 and 1")
    kept = np.flatnonzero(mask * (not sample.remove_sample))
    sequence = Sequence(
        index, sample.group_index, trajectory, tokens.astype(np.int32), kept + len(tokens) - length, length
    )
    for name, flag in needed.items():
        if len(kept) and getattr(sample, name) is None:
            raise ValueError(f"it has no {name}, which {flag} needs")
    for name in ("rollout_log_probs", "teacher_log_probs"):
        if not len(kept):
            sequence.columns[name] = np.empty(0, np.float32)
        elif getattr(sample, name) is not None:
            sequence.columns[name] = over_response(name)[kept]
            if name in needed and not np.isfinite(sequence.columns[name]).all():
                raise ValueError(f"{name} is not finite at every loss token")
    if "rollout_routed_experts" in needed and len(kept):
        sequence.routes = _routes(sample, model, sequence.targets[-1])
    return sequence


def _routes(sample: Sample, model: Architecture, tokens: int) -> np.ndarray:
    flat, shape = np.asarray(sample.rollout_routed_experts), (model.layers, model.experts_per_token)
    if flat.size % (shape[0] * shape[1]):
        raise ValueError(f"rollout_routed_experts must have {shape[0]} layers x {shape[1]} experts a token")
    routes = flat.reshape(-1, *shape)
    if len(routes) < tokens:
        raise ValueError(f"rollout_routed_experts covers {len(routes)} of {tokens} tokens")
    if not 0 <= routes.min() <= routes.max() < model.experts:
        raise ValueError(f"rollout_routed_experts names experts outside the model's {model.experts}")
    return routes.astype(np.int16)
