"""Chooses the SGLang flags of each engine that a run starts, and refuses user flags that cannot work."""

from slimerl.config.architecture import Architecture
from slimerl.config.engine_groups import EngineGroup
from slimerl.config.flags import Flags
from slimerl.plan.cuda_graphs import (
    SPECULATING_REQUESTS,
    graph_flags,
    largest_graph,
    most_requests,
    running_requests,
)
from slimerl.plan.engine_split import EngineSplit, check_engine_split, engine_split, fp8_obstacle, replicas
from slimerl.plan.engine_support import unsupported_settings
from slimerl.plan.expert_runner import check_all_to_all, runner_flags
from slimerl.plan.fp8_engines import fp8_flags, has_fp8_engines
from slimerl.plan.lora_plan import lora_flags
from slimerl.plan.mode import Mode
from slimerl.plan.mtp_plan import updates_draft
from slimerl.plan.plan import TrainerPlan, Transport
from slimerl.plan.server_flags import (
    FP8_CACHES,
    adapter_flags,
    cache_dtype,
    check_same_rope,
    decode_flags,
    has_draft,
    installed_kernel_flags,
    server_flags,
    whole_number,
)
from slimerl.plan.sizing import engine_memory_share
from slimerl.plan.speculation import most_rows, speculation_of
from slimerl.types.engine import ONE_GPU, UPDATE_DRAFT
from slimerl.types.errors import UsageError

SINGLE_GPU_SHARE = 0.4  # of the GPU, for all ranks of all engines together under --debug-single-gpu


def engine_flags(mode: Mode, trainer: TrainerPlan | None, group: EngineGroup) -> Flags:
    """Return all flags of one engine of this group. The user's flags override ours."""
    model = _model_of(mode, group)
    split = engine_split(group.flags, group.per_engine)
    in_fp8 = has_fp8_engines(mode) and not group.frozen
    ours: Flags = {}
    if not group.frozen:
        ours |= _policy_flags(mode, trainer)
    elif mode.offloads_engines:
        ours["enable-weights-cpu-backup"] = ()  # a frozen model gets no update to restore its weights
    if in_fp8:
        ours |= fp8_flags()
    if has_draft(group.flags):
        ours |= _draft_flags(mode)
    if updates_draft(trainer, group):
        ours[UPDATE_DRAFT] = ()
    ours |= _memory_flags(mode, trainer)
    if mode.config.model.deterministic:
        ours["enable-deterministic-inference"] = ()
        # Prefill and decoding round a token's keys differently. With a prefix cache or overlapped steps,
        # timing decides which of the two a request reads.
        ours["disable-radix-cache"] = ()
        ours["disable-overlap-schedule"] = ()
    if mode.device == "cuda":
        ours |= _graph_flags(mode, group, split)
        ours |= installed_kernel_flags(ours | group.flags, mode.hardware.largest, model)
        ours |= runner_flags(split, model, updated=trainer is not None and not group.frozen)
    if mode.single_gpu and split.ranks > 1:
        ours |= _one_gpu_flags()
    if not mode.config.engine.disable_decode_kernels:
        ours |= decode_flags(ours | group.flags, mode.device, model)
        ours |= adapter_flags(ours, group.flags)
    ours |= speculation_of(mode, group).flags()
    flags = server_flags(group.flags, device=mode.device, context=mode.context, model=model, ours=ours)
    if in_fp8:
        flags.pop("quantization", None)  # `fp8_flags` replaces it
    return flags


def check_group(mode: Mode, group: EngineGroup, transport: Transport | None) -> None:
    """Refuse a group whose size or flags cannot work. `transport` is how its engines get weights."""
    model = _model_of(mode, group)
    flags = group.flags
    _check_split(mode, group, model)
    if group.frozen and model.vocab != mode.model.vocab:
        raise UsageError(
            f"--sglang-config: {group.frozen.name} has another vocabulary than the policy, whose tokenizer "
            "serves all engines; start it with `slimerl serve`"
        )

    settings: dict[str, object] = {}
    for name, words in flags.items():
        settings[name.replace("-", "_")] = " ".join(words) or True
    settings["device"] = mode.device
    settings["dp_size"] = replicas(flags)
    if problem := next(unsupported_settings(settings, model, transport, external=False), None):
        name, reason = problem
        raise UsageError(f"--sglang-{name.replace('_', '-')} {settings[name]} cannot work: {reason}")

    if transport:
        check_same_rope(flags)
    if transport and model.experts and flags.get("moe-runner-backend") == ("auto",):
        raise UsageError("--sglang-moe-runner-backend auto may pick one that repacks the experts; use triton")
    if mode.device == "cpu" and "rl-on-policy-target" in flags:
        raise UsageError("--sglang-rl-on-policy-target needs a GPU")
    if "speculative-algorithm" in flags:
        _check_speculation(mode, flags, model, transport)


def _model_of(mode: Mode, group: EngineGroup) -> Architecture:
    return group.frozen.architecture if group.frozen else mode.model


def _check_split(mode: Mode, group: EngineGroup, model: Architecture) -> None:
    split = engine_split(group.flags, group.per_engine)
    in_fp8 = has_fp8_engines(mode) and not group.frozen
    check_engine_split(split, model, as_stored=bool(group.frozen) or not mode.layout.trainer)
    check_all_to_all(split, group.flags, model, device=mode.device, node=mode.hardware.largest, fp8=in_fp8)
    if split.all_to_all and mode.single_gpu:
        raise UsageError("--sglang-moe-a2a-backend needs a GPU for each rank, and not --debug-single-gpu")
    has_deepstack = model.deepstack_layers and mode.config.data.multimodal_keys
    if has_deepstack and split.all_to_all and split.attention_tensor > 1:
        raise UsageError(
            f"with images, --sglang-moe-a2a-backend needs --sglang-enable-dp-attention and --sglang-dp-size "
            f"{split.ranks}: SGLang divides the tokens between attention's ranks, but not their features"
        )
    if in_fp8 and (obstacle := fp8_obstacle(split, model)):
        raise UsageError(f"engines of {split.ranks} GPUs cannot run in FP8: {obstacle}")
    if "enable-dp-attention" in group.flags and split.data == 1:
        mode.notes.add("--sglang-enable-dp-attention does nothing without --sglang-dp-size")
    if split.data > 1 and mode.device == "cpu" and mode.config.model.deterministic:
        raise UsageError("--deterministic cannot use DP attention on a CPU, which rounds by a batch's shape")
    limit = whole_number(group.flags, "max-running-requests")
    if limit is not None and limit < split.data:
        raise UsageError(
            f"--sglang-max-running-requests {limit} leaves none to each of {split.data} DP ranks"
        )


def _check_speculation(mode: Mode, flags: Flags, model: Architecture, transport: Transport | None) -> None:
    if mode.config.model.deterministic:
        raise UsageError("--deterministic cannot speculate: what a draft proposes depends on other requests")
    can_draft = model.quirks.has_draft_layer or "speculative-draft-model-path" in flags
    if transport and has_draft(flags) and not can_draft:
        raise UsageError(
            f"{model.family} has no layer to draft with; give --sglang-speculative-draft-model-path"
        )
    uses_own_layer = has_draft(flags) and "speculative-draft-model-path" not in flags
    if transport and uses_own_layer and model.quantised == "int4":
        raise UsageError(
            "an INT4 checkpoint cannot draft for engines that run it unquantised; give an unquantised "
            "model as --sglang-speculative-draft-model-path"
        )
    if "max-running-requests" not in flags:
        mode.notes.add(
            f"a speculating engine runs {SPECULATING_REQUESTS} requests at most; "
            "see --sglang-max-running-requests"
        )


def _policy_flags(mode: Mode, trainer: TrainerPlan | None) -> Flags:
    """Return the flags of an engine that serves the policy, most of which let it take weight updates."""
    model = mode.model
    flags: Flags = {}
    if mode.config.algorithm.use_rollout_routing_replay:
        flags["enable-return-routed-experts"] = ()
    if not trainer:
        return flags
    if trainer.lora and not trainer.lora.merges:
        flags |= lora_flags(mode, trainer.lora)
    elif model.quantised or not mode.config.weights.check_weight_update_equal:
        flags["load-format"] = ("dummy",)  # the trainer sends the weights, so they are read from disk once
    if model.quantised:
        flags["json-model-override-args"] = ('{"quantization_config": null}',)
    return flags


def _draft_flags(mode: Mode) -> Flags:
    """Return the flags that make an engine load and keep its draft's weights, which updates may omit."""
    flags: Flags = {"speculative-draft-load-format": ("auto",)}
    if mode.offloads_engines:
        flags["enable-draft-weights-cpu-backup"] = ()
    return flags


def _memory_flags(mode: Mode, trainer: TrainerPlan | None) -> Flags:
    flags: Flags = {}
    if mode.offloads_engines:
        flags["enable-memory-saver"] = ()
    if mode.single_gpu:
        ranks = sum(len(engine.slots) for engine in mode.layout.engines)
        flags["mem-fraction-static"] = (f"{SINGLE_GPU_SHARE / ranks:.2f}",)
    elif trainer and mode.takes_turns:
        flags["mem-fraction-static"] = (f"{engine_memory_share(mode, trainer):.2f}",)
    return flags


def _one_gpu_flags() -> Flags:
    """Return the flags of an engine whose ranks share a GPU. Only NCCL's collectives work between those."""
    return {ONE_GPU: (), "disable-custom-all-reduce": (), "enforce-disable-flashinfer-allreduce-fusion": ()}


def _graph_flags(mode: Mode, group: EngineGroup, split: EngineSplit) -> Flags:
    requests = most_requests(mode, split)
    running = running_requests(group.flags, split, requests)
    largest = largest_graph(group.flags, split, requests)
    if 0 < largest < running:
        mode.notes.add(
            f"an engine may decode {running} requests at once, but its --sglang-cuda-graph-* flags stop at "
            f"{largest}; larger steps are several times slower, and without those flags all are in graphs"
        )
    flags = graph_flags(group.flags, split, most_rows(mode, group))
    # After a prefill in a graph, SGLang reads a DP rank's routes at a decode step's offset. And an idle rank
    # makes up tokens for such a graph, from which an FP8 cache would choose its scales.
    replays_routes = mode.config.algorithm.use_rollout_routing_replay
    if split.data > 1 and (replays_routes or cache_dtype(group.flags) in FP8_CACHES):
        flags["disable-prefill-cuda-graph"] = ()
    return flags
