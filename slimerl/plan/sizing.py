"""Fits the roles to their GPUs by the memory estimate: the micro-batch, offloading, and an engine's share."""

import bisect
from dataclasses import replace

from slimerl.config.engine_groups import EngineGroup
from slimerl.plan.cuda_graphs import largest_graph
from slimerl.plan.delta_plan import delta_memory
from slimerl.plan.engine_memory import engine_memory, graph_memory
from slimerl.plan.engine_split import engine_split
from slimerl.plan.fp8_engines import has_fp8_cache, has_fp8_engines
from slimerl.plan.hardware import GIB
from slimerl.plan.memory import (
    CUDA_CONTEXTS,
    async_export_memory,
    async_save_memory,
    trainer_memory,
    update_memory,
)
from slimerl.plan.mode import Mode
from slimerl.plan.plan import Memory, TrainerPlan
from slimerl.plan.speculation import most_rows

DEFAULT_TOKENS = {"cpu": 2048, "cuda": 8192}  # in a micro-batch, where the memory estimate does not decide
TOKEN_CHOICES = range(1024, 32768 + 1, 1024)
USUAL_GPU = 80 * GIB  # assumed where a GPU's memory is unknown
WORKING_SHARE = 0.7  # of the free memory; the rest is for fragments, buckets and experts that get more tokens
# The share of the free memory that the longest sample may need when an engine's weights stay on the GPU.
MOST_WORKING_SHARE = 0.85
RESIDENT_SHARE = 0.4  # a trainer below this share of the GPU leaves an engine enough to stay beside it
# An engine's share of the memory that it finds free. The rest is for graphs, activations and our buckets.
ENGINE_SHARE = 0.8
# The least memory that an engine's activations and our buckets get, which matters on a small GPU.
BESIDE_THE_GRAPHS = 3 * GIB


def trainer_memory_of(mode: Mode, trainer: TrainerPlan) -> Memory:
    """Estimate the memory of one trainer rank."""
    chunk = mode.config.batch.log_probs_chunk_size
    longest = trainer.packing.most_tokens(mode.longest_sample, mode.longest_prompt)
    memory = trainer_memory(mode.model, trainer, mode.device, chunk=chunk, longest=longest)
    memory = replace(memory, host=memory.host + delta_memory(mode, trainer))
    if mode.source == "engines" and (not trainer.lora or trainer.lora.merges):
        bucket = mode.config.weights.update_weight_buffer_size
        memory = replace(memory, update=update_memory(mode.model, trainer, mode.device, bucket))
    options = mode.config.checkpoint
    host = memory.host
    if options.async_save and options.save:
        host += async_save_memory(mode.model, trainer, mode.device, with_optimizer=not options.no_save_optim)
    if options.async_save and options.save_hf:
        host += async_export_memory(mode.model, trainer, mode.device)
    return replace(memory, host=host)


def engine_memory_of(mode: Mode, trainer: TrainerPlan | None) -> Memory:
    """Estimate the memory of one rank of the engine whose ranks need the most."""
    lora = trainer.lora if trainer else None
    fp8 = has_fp8_engines(mode)
    fp8_cache = has_fp8_cache(mode)
    graphs = _graph_memory_of(mode)
    estimates = [
        engine_memory(
            mode.model,
            mode.device,
            split=engine_split(group.flags, group.per_engine),
            context=mode.lengths.longest_sample if mode.device == "cuda" else mode.context,
            fp8=fp8,
            fp8_cache=fp8_cache,
            adapter=lora.parameters if lora and not lora.merges else 0,
            graphs=graphs,
        )
        for group in _engine_groups(mode)
    ]
    memory = max(estimates, key=lambda estimate: estimate.peak)
    if lora and lora.base_stays:
        return replace(memory, unreleased=memory.resident)
    return memory


def engine_weights_can_stay(mode: Mode, trainer: TrainerPlan) -> bool:
    """Tell whether an engine's frozen weights fit on the GPU during the trainer's turn.

    Taking them to the host and back would cost seconds in each step.
    """
    cluster = mode.config.cluster
    gpu_memory = mode.hardware.largest.gpu_memory
    if not mode.takes_turns or not gpu_memory:
        return False
    user_chose = cluster.offload or cluster.offload_rollout is not None
    if user_chose or any(engine.group.frozen for engine in mode.layout.engines):
        return False
    memory = trainer_memory_of(mode, trainer)
    free = gpu_memory - CUDA_CONTEXTS - memory.resident - engine_memory_of(mode, trainer).resident
    return memory.working <= MOST_WORKING_SHARE * free


def with_largest_micro_batch(mode: Mode, trainer: TrainerPlan) -> TrainerPlan:
    """Return the trainer with the largest micro-batch that fits well, unless the user chose its size."""
    free = _free_for_a_micro_batch(mode, trainer)
    if mode.config.batch.max_tokens_per_gpu or free is None:
        return trainer

    def sized(tokens: int) -> TrainerPlan:
        max_tokens = tokens * trainer.parallel.context_parallel_size
        return replace(trainer, packing=replace(trainer.packing, max_tokens=max_tokens))

    def working_memory(tokens: int) -> int:
        return trainer_memory_of(mode, sized(tokens)).working

    room = max(WORKING_SHARE * free, working_memory(TOKEN_CHOICES[0]))  # the longest sample runs in any case

    choices = list(TOKEN_CHOICES)
    if trainer.parallel.pipeline_model_parallel_size > 1:  # a pipeline needs many micro-batches to stay full
        choices = [tokens for tokens in choices if tokens <= DEFAULT_TOKENS["cuda"]]
    fitting = bisect.bisect(choices, room, key=working_memory)
    return sized(choices[fitting - 1])


def tokens_that_fit(mode: Mode, trainer: TrainerPlan) -> int | None:
    """Return the most tokens to which a micro-batch may grow, or None on a CPU, which has no limit.

    A grown micro-batch may take the same share of the memory as the default budget, and no more.
    """
    if mode.device == "cpu":
        return None
    free = _free_for_a_micro_batch(mode, trainer)
    if free is None:
        return 0
    # The working memory grows no faster than the tokens do.
    estimated_tokens = trainer.packing.most_tokens(mode.longest_sample, mode.longest_prompt)
    bytes_per_token = trainer_memory_of(mode, trainer).working / estimated_tokens
    return max(int(WORKING_SHARE * free / bytes_per_token), 0)


def _free_for_a_micro_batch(mode: Mode, trainer: TrainerPlan) -> int | None:
    """Return the bytes of a GPU that are free in the trainer's turn, or None if that is not known."""
    gpu_memory = mode.hardware.largest.gpu_memory
    if mode.device == "cpu" or not gpu_memory:
        return None
    if mode.single_gpu or (mode.takes_turns and not mode.offloads_engines):
        return None  # other processes hold an unknown part of the GPU
    free = gpu_memory - CUDA_CONTEXTS - trainer_memory_of(mode, trainer).resident
    if mode.takes_turns:
        free -= engine_memory_of(mode, trainer).unreleased
    return free


def offloads_trainer(mode: Mode, trainer: TrainerPlan) -> bool:
    """Tell whether the trainer moves to host memory between its turns."""
    cluster = mode.config.cluster
    if mode.may_offload_trainer and cluster.offload_train is not None:
        return cluster.offload_train
    if mode.may_offload_trainer and cluster.offload:
        return True
    if not mode.takes_turns:
        return False
    if "mem-fraction-static" in mode.config.server_flags:
        return True  # a share that the user set assumes that the engine has the GPU to itself
    gpu_memory = mode.hardware.largest.gpu_memory or USUAL_GPU
    return trainer_memory_of(mode, trainer).resident > RESIDENT_SHARE * gpu_memory


def engine_memory_share(mode: Mode, trainer: TrainerPlan) -> float:
    """Return the share that an engine takes of the memory that it finds free on a trainer's GPU."""
    memory = trainer_memory_of(mode, trainer)
    free = (mode.hardware.largest.gpu_memory or USUAL_GPU) - CUDA_CONTEXTS
    if not trainer.offload:
        free -= memory.resident
    kept_clear = max((1 - ENGINE_SHARE) * free, _graph_memory_of(mode) + BESIDE_THE_GRAPHS)
    if not mode.offloads_engines:  # then a training step must fit beside the engine
        kept_clear += memory.peak if trainer.offload else memory.working
    return max(0.1, 1 - kept_clear / max(free, 1))


def _graph_memory_of(mode: Mode) -> int:
    """Return the bytes that CUDA graphs take on one GPU, in the engine whose graphs are largest."""
    if mode.device == "cpu":
        return 0
    sizes = []
    for group in _engine_groups(mode):
        split = engine_split(group.flags, group.per_engine)
        requests = largest_graph(group.flags, split, most_rows(mode, group))
        sizes.append(graph_memory(mode.model, split, requests))
    return max(sizes)


def _engine_groups(mode: Mode) -> list[EngineGroup]:
    """Return each group of the run's own engines once."""
    return list({id(engine.group): engine.group for engine in mode.layout.engines}.values())
