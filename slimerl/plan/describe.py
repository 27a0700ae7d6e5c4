"""Puts a Plan into words, and compares what it needs with what the cluster has."""

from collections.abc import Iterator

from slimerl.plan.hardware import GIB, Hardware
from slimerl.plan.plan import EnginePlan, GenerationPlan, Memory, Plan, TrainerPlan
from slimerl.types.engine import SPECULATE, SPECULATE_ALWAYS


def describe(plan: Plan) -> str:
    """Return the Plan as a run prints it."""
    lines = [f"  {heading:<10} {text}" for heading, text in _rows(plan)]
    return "\n".join(["Plan", *lines])


def fits(plan: Plan, hardware: Hardware) -> bool:
    """Tell whether the Plan's bundles fit on the nodes."""
    if plan.reservation.resource == "CPU" and not hardware.shared:
        # A private cluster has as many CPU slots as it needs, but --debug-single-gpu needs its one GPU.
        return plan.device == "cpu" or hardware.gpus > 0 or not plan.reservation.bundles
    free = _capacity(plan, hardware)
    for bundle in sorted(plan.reservation.bundles, reverse=True):
        tightest = min((room for room in free if room >= bundle), default=None)
        if tightest is None:
            return False
        free[free.index(tightest)] -= bundle
    return True


def shortage(plan: Plan, hardware: Hardware) -> str:
    """Say what the job needs, what the cluster has, and which flags would fit."""
    capacity = _capacity(plan, hardware)
    lines = [f"the job needs {_placement(plan)}; the cluster has {sum(capacity)}:"]
    lines += [f"  {node.address}: {node.gpus} GPUs, {node.cpus} CPUs" for node in hardware.nodes]
    lines.append(f"flags that would fit: {_fitting_flags(plan, capacity)}")
    return "\n".join(lines)


def _rows(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield the heading and the text of each row."""
    model = plan.model
    yield "model", f"{model.family}, {_millions(model.parameters)} parameters, {plan.dtype} on {plan.device}"
    yield "samples", f"from {plan.source}, up to {plan.max_context} tokens"
    yield "placement", _placement(plan)
    if trainer := plan.trainer:
        yield "trainer", _trainer(trainer)
        if lora := trainer.lora:
            yield (
                "LoRA",
                f"rank {lora.rank}, {_millions(lora.parameters)} parameters: {' '.join(lora.targets)}",
            )
        shape = "prefix trees" if trainer.packing.share_prefixes else "flat"
        yield "batches", f"{shape}, {trainer.packing.max_tokens} tokens a micro-batch"
    if generation := plan.generation:
        for engine in generation.engines:
            yield engine.name, _engine(plan, generation, engine)
        if generation.staleness:
            yield "staleness", f"at most {generation.staleness} update(s)"
    for role, memory in plan.memory.items():
        yield "memory", f"about {_memory(plan, memory)} memory for each {role} rank"
    for note in plan.notes:
        yield "note", note
    for warning in plan.warnings:
        yield "warning", warning


def _trainer(trainer: TrainerPlan) -> str:
    parallel = trainer.parallel
    sizes = (
        f"{len(trainer.slots)} rank(s): DP {trainer.data_parallel}, "
        f"TP {parallel.tensor_model_parallel_size}, PP {parallel.pipeline_model_parallel_size}, "
        f"CP {parallel.context_parallel_size}, EP {parallel.expert_model_parallel_size}"
    )
    features = {
        "sequence parallel": parallel.sequence_parallel,
        "trains the MTP layer": trainer.mtp,
        "reference": trainer.reference,
        "critic": trainer.critic,
        "teacher": trainer.teacher,
        "starts on finished groups": trainer.head_start,
        "optimizer on the host": trainer.optimizer_on_host,
        "offloaded between turns": trainer.offload,
    }
    active = [name for name, is_on in features.items() if is_on]
    return ", ".join([sizes, *active])


def _engine(plan: Plan, generation: GenerationPlan, engine: EnginePlan) -> str:
    nodes = len({slot.bundle for slot in engine.slots})
    if engine.address:
        parts = [f"external at {engine.address}"]
    elif nodes > 1:
        parts = [f"TP {len(engine.slots)} over {nodes} nodes"]
    else:
        parts = [f"TP {len(engine.slots)}"]
    if engine.frozen:
        parts.append(f"frozen, as {engine.frozen.name}")
    elif generation.fp8:
        parts.append("in FP8")
    if engine.server_flags.keys() & {SPECULATE, SPECULATE_ALWAYS}:
        parts.append("speculates")
    if engine.colocated:
        parts.append("colocated")
    if engine.colocated and generation.offload:
        keeps_weights = plan.adapter and plan.adapter.base_stays
        parts.append("its cache is freed between turns" if keeps_weights else "offloaded between turns")
    if engine.transport:
        parts.append("gets the adapter" if plan.adapter else f"weights by {engine.transport}")
    if engine.transport and generation.delta:
        parts.append("as deltas")
    return ", ".join(parts)


def _memory(plan: Plan, memory: Memory) -> str:
    if plan.device == "cpu":
        return f"{(memory.peak + memory.host) / GIB:.1f} GiB of host"
    return f"{memory.peak / GIB:.1f} GiB of GPU and {memory.host / GIB:.1f} GiB of host"


def _placement(plan: Plan) -> str:
    bundles = plan.reservation.bundles
    plural = "" if sum(bundles) == 1 else "s"
    text = f"{sum(bundles)} {plan.reservation.resource}{plural}"
    if len(bundles) > 1:
        text += f" ({' + '.join(map(str, bundles))}, each part on one node)"
    return text


def _millions(count: int) -> str:
    return f"{count / 1e6:,.1f}M"


def _capacity(plan: Plan, hardware: Hardware) -> list[int]:
    """Return the slots that each node has."""
    return [node.gpus if plan.device == "cuda" else node.cpus for node in hardware.nodes]


def _fitting_flags(plan: Plan, capacity: list[int]) -> str:
    """Return the flags that put the job on the cluster's largest nodes."""
    per_node = max(capacity)
    if per_node == 0:
        return "--device cpu"
    nodes = capacity.count(per_node)
    trainer_flags = f"--actor-num-nodes {nodes} --actor-num-gpus-per-node {per_node}"
    engine_flags = f"--rollout-num-gpus {nodes * per_node}"
    if not plan.engine_slots:
        return trainer_flags
    if not plan.trainer:
        return engine_flags
    return f"{trainer_flags} {engine_flags} --colocate"
