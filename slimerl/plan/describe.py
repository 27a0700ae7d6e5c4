"""Puts a Plan into words, and compares what it needs with what the cluster has."""

from slimerl.plan.hardware import GIB, Hardware
from slimerl.plan.plan import Plan, Slot


def describe(plan: Plan) -> str:
    model = plan.model
    size = f"{model.parameters / 1e6:,.1f}M parameters"
    rows = [
        ("model", f"{model.family}, {size}, {plan.dtype} on {plan.device}"),
        ("samples", f"from {plan.source}, up to {plan.max_context} tokens"),
        ("placement", _needed(plan)),
    ]
    if trainer := plan.trainer:
        parallel, packing = trainer.parallel, trainer.packing
        extras = {
            "sequence parallel": parallel.sequence_parallel,
            "reference": trainer.reference,
            "critic": trainer.critic,
            "teacher": trainer.teacher,
            "starts on finished groups": trainer.head_start,
            "optimizer on the host": trainer.optimizer_on_host,
            "offloaded between turns": trainer.offload,
        }
        sizes = (
            f"{len(trainer.slots)} rank(s): DP {trainer.data_parallel}, "
            f"TP {parallel.tensor_model_parallel_size}, PP {parallel.pipeline_model_parallel_size}, "
            f"CP {parallel.context_parallel_size}, EP {parallel.expert_model_parallel_size}"
        )
        rows.append(("trainer", ", ".join([sizes, *(name for name, on in extras.items() if on)])))
        if lora := trainer.lora:
            rows.append(
                (
                    "LoRA",
                    f"rank {lora.rank}, {lora.parameters / 1e6:,.1f}M parameters: {' '.join(lora.targets)}",
                )
            )
        shape = "prefix trees" if packing.share_prefixes else "flat"
        rows.append(("batches", f"{shape}, {packing.max_tokens} tokens a micro-batch"))
    if generation := plan.generation:
        for engine in generation.engines:
            parts = [f"external at {engine.address}" if engine.address else _slots(engine.slots)]
            parts += [f"frozen, as {engine.frozen.name}"] if engine.frozen else []
            parts += ["in FP8"] * (generation.fp8 and not engine.frozen)
            parts += ["colocated"] * engine.colocated
            freed = "its cache is freed" if plan.adapter and plan.adapter.base_stays else "offloaded"
            parts += [f"{freed} between turns"] * (engine.colocated and generation.offload)
            parts += ["gets the adapter" if plan.adapter else f"weights by {engine.transport}"] * bool(
                engine.transport
            )
            rows.append((engine.name, ", ".join(parts)))
        if generation.staleness:
            rows.append(("staleness", f"at most {generation.staleness} update(s)"))
    for role, memory in plan.memory.items():
        on_gpu = f"{memory.peak / GIB:.1f} GiB of GPU and {memory.host / GIB:.1f} GiB of host"
        amount = on_gpu if plan.device == "cuda" else f"{(memory.peak + memory.host) / GIB:.1f} GiB of host"
        rows.append(("memory", f"about {amount} memory for each {role} rank"))
    rows += [("note", note) for note in plan.notes] + [("warning", warning) for warning in plan.warnings]
    return "\n".join(["Plan", *(f"  {name:<10} {text}" for name, text in rows)])


def fits(plan: Plan, hardware: Hardware) -> bool:
    """Whether the bundles fit on the nodes. A private cluster has as many CPU slots as it needs."""
    if plan.reservation.resource == "CPU" and not hardware.shared:
        return plan.device == "cpu" or hardware.gpus > 0 or not plan.reservation.bundles
    free = _capacity(plan, hardware)
    for bundle in sorted(plan.reservation.bundles, reverse=True):
        free.sort()
        node = next((i for i, room in enumerate(free) if room >= bundle), None)
        if node is None:
            return False
        free[node] -= bundle
    return True


def shortage(plan: Plan, hardware: Hardware) -> str:
    capacity = _capacity(plan, hardware)
    lines = [f"the job needs {_needed(plan)}; the cluster has {sum(capacity)}:"]
    lines += [f"  {node.address}: {node.gpus} GPUs, {node.cpus} CPUs" for node in hardware.nodes]
    most = max(capacity)
    if most == 0:
        return "\n".join([*lines, "flags that would fit: --device cpu"])
    nodes = capacity.count(most)
    flags = f"--actor-num-nodes {nodes} --actor-num-gpus-per-node {most}"
    if plan.generation and any(engine.slots for engine in plan.generation.engines):
        engines = f"--rollout-num-gpus {nodes * most}"
        flags = f"{flags} {engines} --colocate" if plan.trainer else engines
    return "\n".join([*lines, f"flags that would fit: {flags}"])


def _capacity(plan: Plan, hardware: Hardware) -> list[int]:
    return [node.gpus if plan.device == "cuda" else node.cpus for node in hardware.nodes]


def _needed(plan: Plan) -> str:
    bundles = plan.reservation.bundles
    parts = f" ({' + '.join(map(str, bundles))}, each part on one node)" if len(bundles) > 1 else ""
    return f"{sum(bundles)} {plan.reservation.resource}s{parts}"


def _slots(slots: tuple[Slot, ...]) -> str:
    nodes = len({slot.bundle for slot in slots})
    return f"TP {len(slots)}" + (f" over {nodes} nodes" if nodes > 1 else "")
