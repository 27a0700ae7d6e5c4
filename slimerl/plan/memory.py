"""Estimates what the trainer needs in memory, and says when the machines are too small for a job."""

import math

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import Vision
from slimerl.plan.activations import layer_activations, residual, tower_activations
from slimerl.plan.hardware import GIB, Hardware
from slimerl.plan.model_split import replica_size, stage_layers
from slimerl.plan.plan import Device, GenerationPlan, Memory, TrainerPlan

FP32 = 4  # bytes
BF16 = 2
FP8 = 1
VALUE_BYTES = {"cpu": FP32, "cuda": BF16}  # of a weight or an activation
PROCESS = {"cpu": GIB, "cuda": 3 * GIB}  # host memory of Python, torch and the kernels
CUDA_CONTEXTS = 2 * GIB
FULL_LOGIT_TENSORS = 4  # in fp32: the logits, a loss's log-softmax of them, and a gradient of each
MTP_TENSORS = 6  # as wide as the residual: two inputs, their norms, and the output before and after its norm
SAVED_OPTIMIZER_BYTES = 3 * FP32  # for each parameter: its fp32 weight and Adam's two moments
CPU_CACHE_TOKENS = 32768
DEEP_EP_NODE = 8  # between nodes, DeepEP takes each 8 consecutive ranks to be one node
DEEP_EP_QUEUE = 10 * 288  # tokens, in 10 channels: one queue for each rank of the node, and one for each node
DEEP_EP_TOKEN_HEADER = 2048
NVSHMEM_HEAP = GIB // 2  # DeepEP has it grow in steps of this size


def trainer_memory(
    model: Architecture, trainer: TrainerPlan, device: Device, chunk: int, longest: int
) -> Memory:
    """Estimate one rank's memory.

    `chunk` is the number of tokens whose logits exist at one time. `longest` is the most tokens that a
    micro-batch holds if long samples take it over its budget; see `Packing.most_tokens`.
    """
    held = parameters_on_a_rank(model, trainer)
    weights = weights_on_a_rank(model, trainer, device)
    gradients = FP32 * (_adapter_on_a_rank(trainer) or held + _mtp_on_a_rank(model, trainer))
    if trainer.critic:
        gradients += FP32 * held

    optimised = trained_parameters(model, trainer) // len(trainer.slots)  # the ranks share the optimizer
    fp32_weights = FP32 * optimised if device == "cuda" else 0
    moments = 2 * FP32 * optimised
    host = PROCESS[device]
    if trainer.optimizer_on_host:
        optimizer = 0
        host += moments + 2 * fp32_weights  # with a gradient for each weight
    else:
        optimizer = fp32_weights + moments
    if trainer.offload:
        host += weights + optimizer

    tokens = max(trainer.packing.max_tokens, longest) // trainer.parallel.context_parallel_size
    working = _working_memory(model, trainer, width=VALUE_BYTES[device], tokens=tokens, chunk=chunk)
    buffers = _deep_ep_buffers(model, trainer)
    resident = weights + gradients + optimizer + buffers
    return Memory(resident=resident, working=working, host=host, unreleased=buffers)


def _deep_ep_buffers(model: Architecture, trainer: TrainerPlan) -> int:
    """Return the bytes of DeepEP's queues, which it allocates itself and keeps."""
    if not trainer.deep_ep:
        return 0
    ranks = trainer.parallel.expert_model_parallel_size * trainer.parallel.expert_tensor_parallel_size
    token = BF16 * model.hidden + DEEP_EP_TOKEN_HEADER
    if ranks <= DEEP_EP_NODE:
        return ranks * DEEP_EP_QUEUE * token
    return (DEEP_EP_NODE + ranks // DEEP_EP_NODE) * DEEP_EP_QUEUE * token + NVSHMEM_HEAP


def weights_on_a_rank(model: Architecture, trainer: TrainerPlan, device: Device) -> int:
    """Return the bytes of all models' weights on a rank."""
    held = parameters_on_a_rank(model, trainer)
    only_of_the_policy = _adapter_on_a_rank(trainer) + _mtp_on_a_rank(model, trainer)
    return VALUE_BYTES[device] * (held * _model_copies(trainer) + only_of_the_policy)


def _adapter_on_a_rank(trainer: TrainerPlan) -> int:
    return trainer.lora.parameters // trainer.parallel.pipeline_model_parallel_size if trainer.lora else 0


def _mtp_on_a_rank(model: Architecture, trainer: TrainerPlan) -> int:
    """Count the parameters of a trained multi-token prediction layer on a rank of the last stage."""
    if not trainer.mtp:
        return 0
    parallel = trainer.parallel
    block = model.mtp_model
    expert_ranks = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    dense = (block.parameters - block.expert_parameters) // parallel.tensor_model_parallel_size
    return dense + block.expert_parameters // expert_ranks + 2 * model.hidden**2


def parameters_on_a_rank(model: Architecture, trainer: TrainerPlan) -> int:
    """Count the parameters of one copy of the model that a rank of the fullest stage holds."""
    parallel = trainer.parallel
    tensor = parallel.tensor_model_parallel_size
    expert_ranks = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    dense = model.parameters - model.expert_parameters - model.embeddings
    in_layers = dense // tensor + model.expert_parameters // expert_ranks
    stages = [in_layers * layers // model.layers for layers in stage_layers(parallel, model.layers)]
    if len(stages) == 1:
        held = in_layers + model.embeddings // tensor
    else:  # the first stage has the embedding, and the last the output layer
        held = max(*stages, max(stages[0], stages[-1]) + model.vocab * model.hidden // tensor)
    if model.vision and trainer.vision_tower:
        held += model.vision.parameters
    return held


def _model_copies(trainer: TrainerPlan) -> int:
    copies = 1
    if trainer.critic:
        copies += 1
    if trainer.teacher:
        copies += 1
    if trainer.reference and not trainer.lora:  # LoRA's reference is the policy with its adapter off
        copies += 1
    return copies


def trained_parameters(model: Architecture, trainer: TrainerPlan) -> int:
    """Count the parameters that get an optimizer's state, over all ranks."""
    parameters = trainer.lora.parameters if trainer.lora else model.parameters
    if trainer.critic:
        parameters += model.parameters
    if trainer.mtp:
        parameters += model.mtp_model.parameters + 2 * model.hidden**2
    return parameters


def _working_memory(model: Architecture, trainer: TrainerPlan, *, width: int, tokens: int, chunk: int) -> int:
    """Return the bytes of a rank's activations at their peak, for a micro-batch of `tokens` on that rank."""
    parallel = trainer.parallel
    layer_counts = model.layer_counts
    by_kind = {spec: layer_activations(model, spec, trainer, width) for spec in layer_counts}
    mean_layer = sum(by_kind[spec].kept * count for spec, count in layer_counts.items()) // model.layers
    largest_layer = max(layer.kept for layer in by_kind.values())
    stored = _stored_values(model, trainer, mean_layer=mean_layer, largest_layer=largest_layer)

    logit_values = 2 * min(chunk, tokens) * model.vocab // parallel.tensor_model_parallel_size
    layer_values = tokens * max(layer.passing for layer in by_kind.values())
    passing = width * max(logit_values, layer_values)
    if trainer.packing.whole_samples:  # each TP and CP rank then holds the logits of all tokens
        all_tokens = tokens * parallel.context_parallel_size
        passing = max(passing, FP32 * FULL_LOGIT_TENSORS * all_tokens * model.vocab)
    if trainer.mtp:
        passing += width * _mtp_values(model, trainer, width=width, tokens=tokens)
    if model.vision and trainer.vision_tower:
        return _with_images(model.vision, trainer, width, stored=width * tokens * stored, passing=passing)
    return width * tokens * stored + passing


def _with_images(vision: Vision, trainer: TrainerPlan, width: int, *, stored: int, passing: int) -> int:
    """Return the peak if images fill a micro-batch's budget. `stored` and `passing` are the layers' bytes."""
    tower = tower_activations(vision, trainer.trains_vision_tower)
    tokens = trainer.packing.max_tokens  # each CP rank encodes all images
    in_flight = trainer.parallel.pipeline_model_parallel_size
    # While the tower runs, the layers hold only the other micro-batches of the pipeline.
    in_the_tower = stored * (in_flight - 1) // in_flight + width * tokens * tower.passing
    return in_flight * width * tokens * tower.kept + max(stored + passing, in_the_tower)


def _mtp_values(model: Architecture, trainer: TrainerPlan, *, width: int, tokens: int) -> int:
    """Count the values that the multi-token prediction layer holds while its logits are computed."""
    assert model.mtp
    parallel = trainer.parallel
    block = layer_activations(model, model.mtp.spec, trainer, width)
    values = tokens * (block.kept + MTP_TENSORS * residual(model, trainer))
    if parallel.pipeline_model_parallel_size > 1 and not model.tied:  # the first stage sends its embedding
        values += model.vocab * model.hidden // parallel.tensor_model_parallel_size
    return values


def _stored_values(model: Architecture, trainer: TrainerPlan, *, mean_layer: int, largest_layer: int) -> int:
    """Count the values that wait for the backward pass, for each token of a micro-batch."""
    parallel = trainer.parallel
    layers = max(stage_layers(parallel, model.layers))
    in_flight = parallel.pipeline_model_parallel_size  # the first stage holds a micro-batch for each stage
    if parallel.recompute_granularity != "full":
        return in_flight * layers * mean_layer

    layer_input = residual(model, trainer)
    if parallel.recompute_method == "uniform":
        chunks = math.ceil(layers / parallel.recompute_num_layers)
        return in_flight * chunks * layer_input + parallel.recompute_num_layers * largest_layer

    recomputed = min(parallel.recompute_num_layers, layers)
    stored = in_flight * (recomputed * layer_input + (layers - recomputed) * mean_layer)
    if recomputed == layers:
        stored += mean_layer  # the layer that is being recomputed
    return stored


def update_memory(model: Architecture, trainer: TrainerPlan, device: Device, bucket: int) -> int:
    """Return the bytes that a rank needs to send the whole model in buckets of the size `bucket`."""
    width = VALUE_BYTES[device]
    largest = max(bucket, width * model.vocab * model.hidden)  # a tensor is never divided
    buffers = min(2 * largest, width * model.parameters)
    in_transit = buffers // 2 if replica_size(trainer.parallel) > 1 else 0  # the other ranks' pieces
    return buffers + in_transit


def async_save_memory(model: Architecture, trainer: TrainerPlan, device: Device, with_optimizer: bool) -> int:
    """Return the host memory in which one rank holds its part of a checkpoint while that is written."""
    parameter_bytes = VALUE_BYTES[device]
    if with_optimizer:
        parameter_bytes += SAVED_OPTIMIZER_BYTES
    return parameter_bytes * trained_parameters(model, trainer) // len(trainer.slots)


def async_export_memory(model: Architecture, trainer: TrainerPlan, device: Device) -> int:
    """Return the host memory in which one rank holds its files of an export while they are written."""
    return VALUE_BYTES[device] * model.parameters // len(trainer.slots)


def host_memory(
    memory: dict[str, Memory], trainer: TrainerPlan | None, generation: GenerationPlan | None, device: Device
) -> int:
    """Return the host memory that a job needs over all of its nodes."""
    processes = {
        "trainer": len(trainer.slots) if trainer else 0,
        "engine": sum(len(engine.slots) for engine in generation.engines) if generation else 0,
    }
    total = 0
    for role, process_memory in memory.items():
        total += processes[role] * process_memory.host
        if device == "cpu":
            total += processes[role] * process_memory.peak
    return total


def gpu_peaks(
    memory: dict[str, Memory], trainer: TrainerPlan | None, generation: GenerationPlan | None
) -> dict[str, int]:
    """Return the bytes on one GPU during each role's turn, with what the other role leaves there."""
    peaks = {role: estimate.peak for role, estimate in memory.items()}
    if trainer and generation and any(engine.colocated for engine in generation.engines):
        peaks["engine"] += memory["trainer"].unreleased if trainer.offload else memory["trainer"].resident
        peaks["trainer"] += memory["engine"].unreleased if generation.offload else memory["engine"].peak
    return peaks


def memory_warnings(
    memory: dict[str, Memory],
    trainer: TrainerPlan | None,
    generation: GenerationPlan | None,
    *,
    device: Device,
    hardware: Hardware,
    longest_sample: int,
) -> list[str]:
    """Return a warning for each kind of memory that the estimate exceeds, with what would help."""
    warnings = []
    host = host_memory(memory, trainer, generation, device)
    if host > hardware.host_memory:
        warnings.append(
            f"the job needs about {host / GIB:.1f} GiB of host memory; "
            f"there is {hardware.host_memory / GIB:.1f}"
        )
    gpu_memory = hardware.largest.gpu_memory
    if device == "cpu" or not gpu_memory:
        return warnings
    for role, peak in gpu_peaks(memory, trainer, generation).items():
        if peak + CUDA_CONTEXTS > gpu_memory:
            warnings.append(
                f"the {role}'s GPUs need about {peak / GIB:.0f} GiB each and have {gpu_memory / GIB:.0f}: "
                f"{_advice(role, trainer, longest_sample)}. `slimerl plan` lists what fits"
            )
    return warnings


def _advice(role: str, trainer: TrainerPlan | None, longest_sample: int) -> str:
    if role == "engine":
        return "raise --rollout-num-gpus-per-engine, lower --rollout-max-context-len or add --offload"
    if trainer and longest_sample > trainer.packing.max_tokens:
        return (
            f"a sample of {longest_sample} tokens runs whole, so add --recompute-granularity full or "
            "--context-parallel-size, or lower --rollout-max-response-len or --rollout-max-context-len"
        )
    return (
        "lower --max-tokens-per-gpu, or add --recompute-granularity full, "
        "--optimizer-cpu-offload or parallelism"
    )
