"""Counts the values that a layer of the trainer holds for one token on one rank."""

from dataclasses import dataclass

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import DeltaNet, LayerSpec, Vision
from slimerl.plan.plan import TrainerPlan

GPU_WIDTH = 2  # the bytes of a value on a GPU; only a GPU runs the delta net's kernels
CHUNK = 64  # the tokens of a delta net that start from one stored state
# The tensors of a delta net's backward pass in plain torch.
CONVOLVED_TENSORS = 5  # as wide as its convolution
DELTA_RULE_TENSORS = 24  # as wide as its values
SCAN_TENSORS = 10  # those of Mamba-2, as wide as its values
CUDNN_KEYS = 2  # the most keys that cuDNN is given for each node of the whole micro-batch
# For each key, its backward pass keeps two fp32 gradients as wide as the queries, and a quarter to spare.
CUDNN_WORKSPACE = 5
PATCHES = 4  # that a vision tower merges into one image token
TOWER_BLOCK_TENSORS = 16  # as wide as a patch, beside the two of the block's MLP


@dataclass(frozen=True, kw_only=True)
class Activations:
    """The values that a layer, or a part of one, holds for one token."""

    kept: int  # from the forward pass until the backward pass
    passing: int  # the peak of temporary values while the layer runs


NOTHING = Activations(kept=0, passing=0)  # of a part that a layer lacks


def residual(model: Architecture, trainer: TrainerPlan) -> int:
    """Count the values of the residual stream."""
    return model.hidden // _sequence_ranks(trainer)


def layer_activations(model: Architecture, spec: LayerSpec, trainer: TrainerPlan, width: int) -> Activations:
    """Count the values of one layer, each of `width` bytes.

    Norms and SwiGLU are computed again in the backward pass, so only their inputs are kept.
    """
    mixer = _mixer(model.in_layer(spec), spec, trainer, width)
    mlp = _mlp(model, spec, trainer)

    # TP splits the values inside the mixer and the MLP. Only sequence parallelism splits the others.
    inner = mixer.kept + mlp.kept
    norms = 2 if spec.mixer and spec.mlp else 1
    outer = norms * model.hidden  # their inputs
    if model.post_norms:
        outer += 2 * model.hidden
    if spec.mlp == "experts":
        outer += model.hidden + model.expert_latent
    if model.normed_branches:  # the router's normed input, and the output of each branch
        outer += 3 * model.hidden
    if latent := model.latent:
        outer += model.hidden + (latent.query_rank or 0) + latent.kv_rank + model.rotary_dim
        if trainer.parallel.context_parallel_size > 1:  # each TP rank keeps the latents of all CP ranks
            outer += latent.kv_rank * trainer.parallel.context_parallel_size * _sequence_ranks(trainer)
    if trainer.transformer_engine:  # it keeps the outputs of norms and of SwiGLU too
        outer += model.hidden
        if spec.mlp == "dense":
            outer += model.hidden
            inner += model.ffn

    tensor = trainer.parallel.tensor_model_parallel_size
    passing = max(mixer.passing - mlp.kept, mlp.passing)  # while the mixer runs, its MLP keeps nothing
    return Activations(
        kept=outer // _sequence_ranks(trainer) + inner // tensor,
        passing=residual(model, trainer) + passing // tensor,
    )


def tower_activations(tower: Vision, trained: bool) -> Activations:
    """Count a vision tower's values for one image token. No parallelism divides them."""
    passing = PATCHES * (TOWER_BLOCK_TENSORS * tower.width + 2 * tower.units)
    if not trained:
        return Activations(kept=0, passing=passing)
    # A block is computed again, so it keeps only its input. A merger keeps three tensors, as the pixels do.
    mergers = 1 + tower.deepstack_layers
    return Activations(kept=PATCHES * tower.width * (tower.blocks + 3 * mergers + 3), passing=passing)


def _mixer(model: Architecture, spec: LayerSpec, trainer: TrainerPlan, width: int) -> Activations:
    if spec.mixer == "delta_net":
        return _delta_net(model, trainer, width)
    if spec.mixer == "mamba":
        return _mamba(model, trainer, width)
    return _attention(model, trainer, width) if spec.mixer else NOTHING


def _mlp(model: Architecture, spec: LayerSpec, trainer: TrainerPlan) -> Activations:
    if spec.mlp == "experts":
        return _experts(model, trainer)
    return _dense_mlp(model) if spec.mlp else NOTHING


def _attention(model: Architecture, trainer: TrainerPlan, width: int) -> Activations:
    queries = model.heads * model.head_dim
    output = model.heads * model.value_dim
    keys_and_values = model.kv_heads * (model.head_dim + model.value_dim)
    context_ranks = trainer.parallel.context_parallel_size
    attended = queries + output + keys_and_values * context_ranks
    kept = attended
    if model.qk_norm or model.joint_qk_norm:
        kept += queries + keys_and_values
    if model.output_gate:
        kept += 3 * queries
    if model.sinks:
        kept += output
    passing = attended
    if context_ranks > 1 and trainer.cudnn_attention and width == GPU_WIDTH:
        copies = 2 * keys_and_values  # with their gradients
        workspace = CUDNN_WORKSPACE * queries if model.kv_heads < model.heads else 0
        passing += CUDNN_KEYS * context_ranks * (copies + workspace)
    return Activations(kept=kept, passing=passing)


def _delta_net(model: Architecture, trainer: TrainerPlan, width: int) -> Activations:
    net = model.delta_net
    assert net
    queries, keys, values, *_ = net.sizes
    # The projections, and the delta rule's output before and after its norm.
    kept = sum(net.sizes) + 2 * values
    if trainer.parallel.context_parallel_size > 1:  # the ranks swap all but the gates
        kept += sum(net.sizes) - values
    if width == GPU_WIDTH:
        return Activations(kept=kept, passing=_in_delta_kernels(net))
    # Only the gradient of the convolution's weights needs the earlier tokens' inputs.
    taps = 0 if trainer.lora else net.kernel - 1
    convolved = (CONVOLVED_TENSORS + taps) * (queries + keys + values)
    return Activations(kept=kept, passing=convolved + DELTA_RULE_TENSORS * values)


def _in_delta_kernels(net: DeltaNet) -> int:
    """Count what the delta rule's backward pass holds, beyond what the layer has freed by then."""
    queries, keys, values, *_ = net.sizes
    states = 2 * net.key_dim * values // CHUNK  # with their gradients
    pairs = 4 * net.value_heads * CHUNK
    gradients = 2 * net.value_heads * net.key_dim + 2 * values
    return queries + keys + 2 * values + states + pairs + gradients


def _mamba(model: Architecture, trainer: TrainerPlan, width: int) -> Activations:
    net = model.mamba
    assert net
    # The projections, and the scan's output before and after its norm.
    kept = sum(net.sizes) + 2 * net.values
    if trainer.parallel.context_parallel_size > 1:  # the ranks swap all but the gates
        kept += sum(net.sizes) - net.values
    convolved = 2 * net.keys + net.values
    states = 2 * net.key_dim * net.values // CHUNK  # with their gradients
    scores = net.value_heads * CHUNK
    if width == GPU_WIDTH:
        return Activations(kept=kept, passing=2 * convolved + net.values + states + scores)
    taps = 0 if trainer.lora else net.kernel - 1
    in_scan = SCAN_TENSORS * net.values + 2 * states + 4 * scores
    return Activations(kept=kept, passing=(CONVOLVED_TENSORS + taps) * convolved + in_scan)


def _dense_mlp(model: Architecture) -> Activations:
    if model.ungated_mlps:  # only the activation's output is kept
        return Activations(kept=model.ffn, passing=2 * model.ffn)
    return Activations(kept=2 * model.ffn, passing=4 * model.ffn)


def _experts(model: Architecture, trainer: TrainerPlan) -> Activations:
    routed = model.experts_per_token * model.expert_hidden
    active = model.active_ffn
    parallel = trainer.parallel
    is_sent = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size > 1
    # Sending the tokens and their results to other ranks copies them.
    forward = 4 * routed if is_sent else routed + active
    backward = routed + 4 * active  # with the activation's output, and the gradients on both of its sides
    kept = 2 * active + 2 * model.shared_ffn
    if model.ungated_mlps:
        backward = routed + 2 * active
        kept = active + model.shared_ffn
    if trainer.lora:  # frozen experts do not keep their inputs
        forward += routed
    else:
        kept += routed
    if model.swiglu_limit:  # this activation's output is stored, and its backward pass has parts in fp32
        backward += active
        if not trainer.lora:
            kept += active
    return Activations(kept=kept, passing=max(forward, backward))


def _sequence_ranks(trainer: TrainerPlan) -> int:
    return trainer.parallel.tensor_model_parallel_size if trainer.parallel.sequence_parallel else 1
