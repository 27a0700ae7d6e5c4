"""Works out how the trainer's parallel sizes split a model, and refuses sizes that do not divide it."""

import math

from slimerl.config.architecture import Architecture
from slimerl.config.options.training import ParallelOptions
from slimerl.types.errors import UsageError


def replica_size(parallel: ParallelOptions) -> int:
    """Return the fewest ranks that hold one copy of the model."""
    dense = parallel.tensor_model_parallel_size * parallel.context_parallel_size
    experts = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    return math.lcm(dense, experts) * parallel.pipeline_model_parallel_size


def lockstep_ranks(parallel: ParallelOptions) -> int:
    """Count the neighbouring DP ranks that hold one set of experts, and so meet in every expert layer."""
    dense = parallel.tensor_model_parallel_size * parallel.context_parallel_size
    experts = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    return math.lcm(dense, experts) // dense


def check_split(parallel: ParallelOptions, model: Architecture, ranks: int) -> None:
    """Check that the parallel sizes divide both the trainer's ranks and the model."""
    tensor = parallel.tensor_model_parallel_size
    experts = parallel.expert_model_parallel_size
    expert_tensor = parallel.expert_tensor_parallel_size
    if ranks % replica_size(parallel):
        raise UsageError(
            f"the trainer has {ranks} GPUs (--actor-num-nodes x --actor-num-gpus-per-node), but its "
            f"parallel sizes need a multiple of {replica_size(parallel)}"
        )
    if experts > 1 and not model.experts:
        raise UsageError(f"--expert-model-parallel-size {experts} needs a model with experts")
    if expert_tensor > 1 and model.linear_bias:
        raise UsageError("--expert-tensor-parallel-size must be 1, since this model's experts have biases")

    _check_divides("--tensor-model-parallel-size", tensor, model.kv_heads, "key-value heads")
    if model.recurrent:
        both = "--tensor-model-parallel-size x --context-parallel-size"
        size = tensor * parallel.context_parallel_size
        what = "Mamba groups" if model.mamba else "linear key heads"
        _check_divides(both, size, model.recurrent.key_heads, what)
    if model.dense_layers:
        _check_divides("--tensor-model-parallel-size", tensor, model.ffn, "feed-forward units")
    _check_divides("--tensor-model-parallel-size", tensor, model.shared_ffn, "units of a shared expert")
    _check_divides("--expert-model-parallel-size", experts, model.experts, "experts")
    _check_divides("--expert-tensor-parallel-size", expert_tensor, model.expert_ffn, "units of an expert")
    stage_layers(parallel, model.layers)


def check_first_stage(parallel: ParallelOptions, model: Architecture) -> None:
    """Check that every layer that takes an image's features is in the first stage, which has the tower."""
    first, *later = stage_layers(parallel, model.layers)
    if later and first < model.deepstack_layers:
        raise UsageError(
            f"images enter this model's first {model.deepstack_layers} layers, but the first pipeline stage "
            f"has only {first}; raise --decoder-first-pipeline-num-layers, or use fewer stages"
        )


def shorter_or_longer_ends(stages: int, layers: int) -> dict[str, int]:
    """Return the options for the first and the last stage, with which the others can be equal.

    Those two also hold the embedding and the output layer, so they are the shorter ones if that can be.
    """
    for middle in (math.ceil(layers / stages), layers // stages):
        first = (layers - middle * (stages - 2) + 1) // 2
        last = layers - middle * (stages - 2) - first
        if last >= 1:
            ends = {"decoder_first_pipeline_num_layers": first, "decoder_last_pipeline_num_layers": last}
            return {name: count for name, count in ends.items() if count != middle}
    return {}


def stage_layers(parallel: ParallelOptions, layers: int) -> list[int]:
    """Return how many layers each pipeline stage holds. Refuse stages that cannot share them equally."""
    stages = parallel.pipeline_model_parallel_size
    if stages > layers:
        raise UsageError(f"--pipeline-model-parallel-size {stages} is more than the model's {layers} layers")
    in_first = parallel.decoder_first_pipeline_num_layers
    in_last = parallel.decoder_last_pipeline_num_layers
    # Each of these is a list of one stage if the user gave its size, and empty otherwise.
    first = [in_first] if in_first else []
    last = [in_last] if in_last else []
    equal_stages = stages - len(first + last)
    left = layers - sum(first + last)
    middle = [left // equal_stages for _ in range(equal_stages)]
    counts = first + middle + last
    if sum(counts) != layers or min(counts) < 1:
        raise UsageError(
            f"--pipeline-model-parallel-size {stages} leaves {left} of {layers} layers for {equal_stages} "
            "equal stages; even it out with --decoder-first-pipeline-num-layers or "
            "--decoder-last-pipeline-num-layers"
        )
    return counts


def _check_divides(option: str, size: int, count: int, what: str) -> None:
    if count % size:
        raise UsageError(f"{option} {size} does not divide the model's {count} {what}")
