"""The part of planning that counts devices, and gives each role its slots."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from slimerl.config.architecture import Architecture
from slimerl.config.engine_groups import EngineGroup, engine_groups
from slimerl.config.options import Config
from slimerl.config.options.training import ParallelOptions
from slimerl.plan.hardware import Hardware
from slimerl.plan.plan import Device, Slot
from slimerl.types.errors import UsageError


@dataclass(frozen=True)
class Layout:
    bundles: tuple[int, ...]
    trainer: tuple[Slot, ...]
    engines: tuple[tuple[Slot, ...], ...]
    colocated: bool
    groups: tuple[EngineGroup, ...] = ()  # by engine


class _Counts(NamedTuple):
    node: int  # GPUs in one; 0 if unknown
    nodes: int  # of the trainer
    ranks: int
    rollout: int  # GPUs of all our engines
    colocated: bool


def _count(
    config: Config,
    hardware: Hardware,
    device: Device,
    trainer: bool,
    groups: list[EngineGroup] | None,
    asynchronous: bool,
) -> _Counts:
    """Fills in the sizes that the flags leave open. `groups` is None if we start no engine."""
    cluster, per_engine = config.cluster, config.cluster.rollout_num_gpus_per_engine
    # Only real GPUs are there to be used up. Otherwise each role gets the least that it needs.
    present = hardware.gpus if device == "cuda" and not config.debug.debug_single_gpu else 0
    node = cluster.num_gpus_per_node or (hardware.largest.gpus if present else 0)
    nodes = cluster.actor_num_nodes
    ranks = nodes * (cluster.actor_num_gpus_per_node or 0) if trainer else 0
    engines = groups is not None
    rollout = cluster.rollout_num_gpus if engines else 0
    if groups:
        total, per_engine = sum(each.gpus for each in groups), 1
        if rollout not in (None, total):
            raise UsageError(
                f"--rollout-num-gpus is {rollout}, but the groups of --sglang-config have {total}"
            )
        rollout = total

    may_share = rollout is None and not asynchronous and present > 0
    none_left = not ranks or present - ranks < per_engine
    colocated = trainer and engines and (cluster.colocate or (may_share and none_left))
    if trainer and not ranks:
        left = present if colocated else present // 2 if rollout is None else present - rollout
        if not config.given("actor_num_nodes") and node and left > node:
            whole = sum(each.gpus // node for each in hardware.nodes)  # smaller nodes cannot take a part
            nodes = max(1, min(left // node, whole))
        unit = math.lcm(replica_size(config.parallel), nodes)
        ranks = max(unit, min(left, nodes * node) // unit * unit)
    if rollout is None:
        rollout = max(per_engine, (ranks if colocated else present - ranks) // per_engine * per_engine)
    if engines and (rollout == 0 or rollout % per_engine):
        raise UsageError(
            f"--rollout-num-gpus {rollout} must be a positive multiple of "
            f"--rollout-num-gpus-per-engine {per_engine}"
        )
    return _Counts(node, nodes, ranks, rollout, colocated)


def lay_out(
    config: Config, hardware: Hardware, device: Device, *, trainer: bool, engines: bool, asynchronous: bool
) -> Layout:
    """`engines` says whether we start any of our own."""
    cluster, per_engine = config.cluster, config.cluster.rollout_num_gpus_per_engine
    groups = engine_groups(config) if engines else None
    node, nodes, ranks, rollout, colocated = _count(config, hardware, device, trainer, groups, asynchronous)
    per_node = ranks // nodes
    if per_node % config.parallel.tensor_model_parallel_size:
        raise UsageError(
            f"--tensor-model-parallel-size {config.parallel.tensor_model_parallel_size} does not divide "
            f"--actor-num-gpus-per-node {per_node}: TP ranks stay on one node"
        )
    bundles = [per_node] * nodes if trainer else []
    trainer_slots = tuple(Slot(rank // per_node, rank % per_node) for rank in range(ranks))
    shared, start, placed = min(ranks, rollout) if colocated else 0, 0, []
    widest = cluster.num_gpus_per_node or (node if hardware.shared else 0)
    for group in groups or [EngineGroup(rollout, per_engine, config.server_flags)]:
        size = group.per_engine
        for _ in range(group.gpus // size):
            if start < shared:
                slots = trainer_slots[start : start + size]
                parts = Counter(slot.bundle for slot in slots).values()
                if len(slots) < size or (len(parts) > 1 and min(parts) < per_node):
                    raise UsageError(
                        f"colocated engines of --rollout-num-gpus-per-engine {size} do not tile "
                        f"the trainer's {nodes} x {per_node} GPUs"
                    )
            elif size % (part := min(size, widest or size)):
                raise UsageError(
                    f"--rollout-num-gpus-per-engine {size} cannot be spread evenly over nodes of {part} GPUs"
                )
            else:
                slots = tuple(Slot(len(bundles) + i // part, i % part) for i in range(size))
                bundles += [part] * (size // part)
            placed += [] if group.placeholder else [(slots, group)]
            start += size
    placed.sort(key=lambda each: bool(each[1].frozen))  # the policy's come first
    return Layout(
        tuple(bundles), trainer_slots, tuple(x for x, _ in placed), colocated, tuple(x for _, x in placed)
    )


def replica_size(parallel: ParallelOptions) -> int:
    """The fewest ranks that hold one copy of the model."""
    dense = parallel.tensor_model_parallel_size * parallel.context_parallel_size
    experts = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    return math.lcm(dense, experts) * parallel.pipeline_model_parallel_size


def check_split(parallel: ParallelOptions, model: Architecture, ranks: int) -> None:
    if ranks % replica_size(parallel):
        raise UsageError(
            f"the trainer has {ranks} GPUs (--actor-num-nodes x --actor-num-gpus-per-node), but its "
            f"parallel sizes need a multiple of {replica_size(parallel)}"
        )
    tensor = ("--tensor-model-parallel-size", parallel.tensor_model_parallel_size)
    experts = ("--expert-model-parallel-size", parallel.expert_model_parallel_size)
    expert_tensor = ("--expert-tensor-parallel-size", parallel.expert_tensor_parallel_size)
    if not model.experts and experts[1] > 1:
        raise UsageError(f"{experts[0]} {experts[1]} needs a model with experts")
    if model.linear_bias and expert_tensor[1] > 1:
        raise UsageError(f"{expert_tensor[0]} must be 1, since this model's experts have biases")
    both = (f"{tensor[0]} x --context-parallel-size", tensor[1] * parallel.context_parallel_size)
    for (name, size), what, count in (
        (tensor, "key-value heads", model.kv_heads),
        (both, "linear key heads", model.delta_net.key_heads if model.delta_net else 0),
        (tensor, "feed-forward units", model.ffn if model.expert_layers < model.layers else 0),
        (tensor, "units of a shared expert", model.shared_ffn),
        (experts, "experts", model.experts),
        (expert_tensor, "units of an expert", model.expert_ffn),
    ):
        if count % size:
            raise UsageError(f"{name} {size} does not divide the model's {count} {what}")
    stage_layers(parallel, model.layers)


def stage_layers(parallel: ParallelOptions, layers: int) -> list[int]:
    """How many layers each pipeline stage holds."""
    stages = parallel.pipeline_model_parallel_size
    first = [count] if (count := parallel.decoder_first_pipeline_num_layers) else []
    last = [count] if (count := parallel.decoder_last_pipeline_num_layers) else []
    others, left = stages - len(first + last), layers - sum(first + last)
    counts = first + [left // max(others, 1)] * others + last
    if sum(counts) != layers or min(counts) < 1:
        raise UsageError(
            f"--pipeline-model-parallel-size {stages} leaves {left} of {layers} layers for {others} equal "
            "stages; even it out with --decoder-first-pipeline-num-layers or "
            "--decoder-last-pipeline-num-layers"
        )
    return counts
