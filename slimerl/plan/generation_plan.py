"""The part of planning that decides how the engines start and get their weights."""

from slimerl.config.flags import Flags
from slimerl.config.training_sets import length_limits
from slimerl.plan.engine_support import unsupported_field, unsupported_settings
from slimerl.plan.environment import engine_environment
from slimerl.plan.hardware import GIB
from slimerl.plan.lora_plan import lora_flags
from slimerl.plan.memory import CUDA_CONTEXTS
from slimerl.plan.mode import Mode
from slimerl.plan.plan import EnginePlan, GenerationPlan, Memory, TrainerPlan, Transport
from slimerl.plan.server_flags import server_flags, whole_number
from slimerl.types.errors import UsageError

ENGINE_SHARE = 0.8  # of the memory that it finds free; the rest is for its activations and our buckets
DETERMINISTIC = {"enable-deterministic-inference", "rl-on-policy-target"}


def plan_generation(mode: Mode, trainer: TrainerPlan | None, memory: dict[str, Memory]) -> GenerationPlan:
    config, engines = mode.config, _engines(mode)
    per_engine = len(engines[0].slots) or 1
    heads, kv_heads = mode.model.heads, mode.model.kv_heads
    flags = config.server_flags
    splits = max(per_engine // _replicas(flags), 1) if "enable-dp-attention" in flags else per_engine
    linear_heads = mode.model.delta_net.key_heads if mode.model.delta_net else 0
    if heads % splits or linear_heads % splits or (kv_heads % splits and splits % kv_heads):
        raise UsageError(f"--rollout-num-gpus-per-engine {per_engine} does not divide the model's heads")
    if mode.single_gpu and per_engine > 1:
        raise UsageError("--debug-single-gpu needs --rollout-num-gpus-per-engine 1")
    if problem := unsupported_field(mode.model):
        raise UsageError(problem)
    if mode.layout.engines:
        _check_server_flags(mode, engines[0].transport)

    offload = mode.takes_turns and config.cluster.offload_rollout is not False
    ours: Flags = {"enable-memory-saver": ()} if offload else {}
    if trainer and trainer.lora and not trainer.lora.merges:
        ours |= lora_flags(mode, trainer.lora, offload)
    elif trainer and (mode.model.quantised or not config.weights.check_weight_update_equal):
        ours["load-format"] = ("dummy",)  # the trainer sends the weights, so they are read from disk once
    if trainer and mode.model.quantised:
        mode.notes.add(f"the {mode.model.quantised} checkpoint is trained, sampled and exported unquantised")
        ours["json-model-override-args"] = ('{"quantization_config": null}',)
    if trainer and mode.model.experts and mode.device == "cuda":
        ours["moe-runner-backend"] = ("triton",)  # on a B200, SGLang would pick one that repacks the experts
    if config.algorithm.use_rollout_routing_replay:
        ours["enable-return-routed-experts"] = ()
    if mode.single_gpu:
        ours["mem-fraction-static"] = (f"{0.4 / max(len(mode.layout.engines), 1):.2f}",)
    elif trainer and mode.takes_turns:
        share = _memory_share(mode, trainer, memory["trainer"], offload)
        ours["mem-fraction-static"] = (f"{share:.2f}",)
    staleness = config.weights.max_weight_staleness
    staleness = int(mode.asynchronous) if staleness is None else staleness
    bounds_age = mode.asynchronous or config.weights.max_weight_staleness is not None
    may_lack_tokens = {"partial_rollout", "custom_generate_function_path", "rollout_function_path"}
    prompt, response = (None, None) if config.agent.name else length_limits(config)
    return GenerationPlan(
        engines=engines,
        offload=offload,
        start_after_trainer=mode.takes_turns or mode.single_gpu,
        staleness=staleness,
        bounds_age=bounds_age,
        keeps_full=_keeps_full(mode, bounds_age),
        remote_teacher=config.algorithm.use_opd and not config.algorithm.opd_teacher_load,
        probe_weights=bool(trainer and (staleness or config.changed() & may_lack_tokens)),
        longest_request=min(prompt + response, mode.context) if prompt and response else mode.context,
        server_flags=server_flags(config.server_flags, mode.device, mode.context, mode.model, ours),
        environment=engine_environment(mode, offload),
    )


def _keeps_full(mode: Mode, bounds_age: bool) -> bool:
    if mode.config.changed() & {"over_sampling_batch_size", "rollout_function_path"}:
        return False  # these start the groups
    if bounds_age:
        mode.notes.unused("groups started early would pass the staleness bound", "partial_rollout")
    return mode.config.sampling.partial_rollout and not bounds_age


def _check_server_flags(mode: Mode, transport: Transport | None) -> None:
    flags = mode.config.server_flags
    settings = mode.config.server_settings() | {"device": mode.device, "dp_size": _replicas(flags)}
    for name, reason in unsupported_settings(settings, mode.model, transport):
        raise UsageError(f"--sglang-{name.replace('_', '-')} {settings[name]} cannot work: {reason}")
    if transport and mode.model.experts and flags.get("moe-runner-backend") == ("auto",):
        raise UsageError("--sglang-moe-runner-backend auto may pick one that repacks the experts; use triton")
    if mode.device == "cpu" and (seeded := flags.keys() & DETERMINISTIC):
        raise UsageError(f"--sglang-{min(seeded)} needs a GPU")
    if "speculative-algorithm" in flags and "max-running-requests" not in flags:
        mode.notes.add("a speculating engine runs 48 requests at most; see --sglang-max-running-requests")


def _replicas(flags: Flags) -> int:
    return whole_number(flags, "dp-size") or whole_number(flags, "data-parallel-size") or 1


def _engines(mode: Mode) -> tuple[EnginePlan, ...]:
    engines = []
    for i, address in enumerate(mode.external):
        engines.append(EnginePlan(f"engine-{i}", (), address, _transport(mode, False), False))
    for i, slots in enumerate(mode.layout.engines):
        colocated = slots[0] in mode.layout.trainer
        engines.append(EnginePlan(f"engine-{i}", slots, None, _transport(mode, colocated), colocated))
    return tuple(engines)


def _transport(mode: Mode, colocated: bool) -> Transport | None:
    if not mode.layout.trainer:
        return None
    if mode.config.weights.update_weight_transport == "disk":
        return "disk"
    return "ipc" if colocated else "broadcast"


def _memory_share(mode: Mode, trainer: TrainerPlan, memory: Memory, offload: bool) -> float:
    """Of what an engine finds free on a trainer's GPU. If it is not offloaded, it leaves room for a step."""
    free = (mode.hardware.largest.gpu_memory or 80 * GIB) - CUDA_CONTEXTS
    free -= 0 if trainer.offload else memory.resident
    step = memory.peak if trainer.offload else memory.working
    return max(0.1, ENGINE_SHARE - (0 if offload else step) / max(free, 1))
