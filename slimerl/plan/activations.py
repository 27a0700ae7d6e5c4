"""Counts the values that a layer of the trainer holds for one token on one rank."""

from dataclasses import dataclass

from slimerl.config.architecture import Architecture, LayerSpec
from slimerl.plan.plan import TrainerPlan

# The fp32 tensors of a delta net's backward pass: as wide as its convolution, and as wide as its values.
CONVOLVED_TENSORS, DELTA_RULE_TENSORS = 5, 24


@dataclass(frozen=True)
class Activations:
    kept: int  # from the forward pass until the backward pass
    passing: int  # the most beside those, while the layer runs


def residual(model: Architecture, trainer: TrainerPlan) -> int:
    return model.hidden // _sequence_ranks(trainer)


def layer_activations(model: Architecture, spec: LayerSpec, trainer: TrainerPlan, width: int) -> Activations:
    """`width` is the bytes of a value. Norms and SwiGLU are computed again, so only their inputs are kept."""
    mixer = _delta_net(model, trainer, width) if spec.mixer == "delta_net" else _attention(model, trainer)
    mlp = _experts(model, trainer) if spec.mlp == "experts" else Activations(2 * model.ffn, 4 * model.ffn)
    unsplit = model.hidden * (2 + 2 * model.post_norms + (spec.mlp == "experts"))
    if latent := model.latent:
        unsplit += model.hidden + (latent.query_rank or 0) + latent.kv_rank + model.rotary_dim
    split, tensor = mixer.kept + mlp.kept, trainer.parallel.tensor_model_parallel_size
    if trainer.transformer_engine:  # it keeps their outputs too
        unsplit += model.hidden * (1 + (spec.mlp == "dense"))
        split += model.ffn * (spec.mlp == "dense")
    return Activations(
        unsplit // _sequence_ranks(trainer) + split // tensor,
        residual(model, trainer) + max(mixer.passing, mlp.passing) // tensor,
    )


def _attention(model: Architecture, trainer: TrainerPlan) -> Activations:
    queries, output = model.heads * model.head_dim, model.heads * model.value_dim
    keys = model.kv_heads * (model.head_dim + model.value_dim)
    attended = queries + output + keys * trainer.parallel.context_parallel_size
    normed, gated = (queries + keys) * model.qk_norm, 3 * queries * model.output_gate
    return Activations(attended + normed + gated + output * model.sinks, attended)


def _delta_net(model: Architecture, trainer: TrainerPlan, width: int) -> Activations:
    net = model.delta_net
    assert net
    convolved, values = sum(net.sizes[:3]), net.sizes[2]
    taps = 0 if trainer.lora else net.kernel - 1  # only the kernel's gradient needs the ancestors' inputs
    wide = (CONVOLVED_TENSORS + taps) * convolved + DELTA_RULE_TENSORS * values
    return Activations(2 * sum(net.sizes) + values, wide * 4 // width)


def _experts(model: Architecture, trainer: TrainerPlan) -> Activations:
    routed = model.experts_per_token * model.hidden
    copies = 3 + (trainer.parallel.expert_model_parallel_size > 1)  # that dispatching and combining make
    kept = 2 * model.active_ffn + 2 * model.shared_ffn
    if trainer.lora:  # frozen experts do not keep their inputs
        return Activations(kept, (copies + 1) * routed)
    return Activations(kept + routed + model.active_ffn, copies * routed)


def _sequence_ranks(trainer: TrainerPlan) -> int:
    return trainer.parallel.tensor_model_parallel_size if trainer.parallel.sequence_parallel else 1
