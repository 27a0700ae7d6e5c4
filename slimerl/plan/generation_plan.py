"""The part of planning that decides which engines a run has, how they get weights, and how they are fed."""

from dataclasses import replace

from slimerl.plan.delta_plan import sends_deltas
from slimerl.plan.engine_flags import check_group, engine_flags
from slimerl.plan.engine_support import unsupported_field
from slimerl.plan.fp8_engines import has_fp8_engines, note_fp8_cache
from slimerl.plan.layout import PlacedEngine
from slimerl.plan.mode import Mode
from slimerl.plan.mtp_plan import updates_draft
from slimerl.plan.plan import EnginePlan, GenerationPlan, TrainerPlan, Transport
from slimerl.plan.process_settings import engine_settings
from slimerl.types.errors import UsageError


def plan_generation(mode: Mode, trainer: TrainerPlan | None) -> GenerationPlan:
    """Return the plan of the engines and of the rollouts that they generate."""
    config = mode.config
    if problem := unsupported_field(mode.model):
        raise UsageError(problem)
    fp8 = has_fp8_engines(mode)
    if trainer:
        _note_model(mode, fp8)
    engines = [_external_engine(mode, f"engine-{i}", address) for i, address in enumerate(mode.external)]
    engines += _own_engines(mode, trainer)

    bounds_age = mode.asynchronous or config.weights.max_weight_staleness is not None
    remote_teacher = config.algorithm.use_opd and not config.algorithm.opd_teacher_load
    # A resumed run would lack the weights that sampled these groups, and so could not repeat them.
    checkpoints_finished_groups = config.model.deterministic and mode.staleness > 0
    stores_samples = (
        config.sampling.partial_rollout or config.debug.save_debug_rollout_data or checkpoints_finished_groups
    )
    may_lack_current_tokens = mode.staleness > 0 or config.sampling.partial_rollout or mode.needs.own_requests
    return GenerationPlan(
        engines=tuple(engines),
        offload=mode.offloads_engines,
        fp8=fp8,
        delta=sends_deltas(mode, trainer),
        updates_drafts=any(updates_draft(trainer, engine.group) for engine in mode.layout.engines),
        start_after_trainer=mode.takes_turns or mode.single_gpu,
        staleness=mode.staleness,
        bounds_age=bounds_age,
        keeps_full=_keeps_full(mode, bounds_age),
        checkpoints_finished_groups=checkpoints_finished_groups,
        samples_as_arrays=not (mode.needs.reads_samples or remote_teacher or stores_samples),
        remote_teacher=remote_teacher,
        probe_weights=trainer is not None and may_lack_current_tokens,
        plugins_choose_sampling=mode.sets.has_own_environments
        or mode.needs.own_rollout
        or mode.needs.own_evaluation,
        longest_request=_longest_request(mode),
        process=engine_settings(mode),
    )


def _note_model(mode: Mode, fp8: bool) -> None:
    """Note what a run that trains does differently because of this model."""
    model = mode.model
    if model.quantised and not mode.external:
        done = "trained and exported" if fp8 else "trained, sampled and exported"
        mode.notes.add(f"the {model.quantised} checkpoint is {done} unquantised")
    if model.quirks.engine_has_stale_routers and mode.external:
        mode.notes.add(
            "start engines of SGLang 0.5.17 by `slimerl serve`: its own launcher's routers ignore updates"
        )
    replays_routes = mode.config.algorithm.use_rollout_routing_replay
    if model.quirks.engine_misplaces_routes and replays_routes and mode.external:
        mode.notes.add(
            "start engines of SGLang 0.5.17 by `slimerl serve`: its own launcher cannot record these routes"
        )


def _external_engine(mode: Mode, name: str, address: str) -> EnginePlan:
    transport = _transport(mode, colocated=False)
    return EnginePlan(name=name, slots=(), address=address, transport=transport, colocated=False)


def _own_engines(mode: Mode, trainer: TrainerPlan | None) -> list[EnginePlan]:
    """Plan the engines that the run starts. There may be thousands, so those that are alike are copies."""
    trainer_bundles = {slot.bundle for slot in mode.layout.trainer}
    kinds: dict[tuple[int, bool], EnginePlan] = {}
    engines = []
    for i, placed in enumerate(mode.layout.engines):
        colocated = placed.slots[0].bundle in trainer_bundles
        kind = (id(placed.group), colocated)
        if kind not in kinds:
            kinds[kind] = _own_engine(mode, trainer, placed, colocated)
        engines.append(replace(kinds[kind], name=f"engine-{i}", slots=placed.slots))
    return engines


def _own_engine(mode: Mode, trainer: TrainerPlan | None, placed: PlacedEngine, colocated: bool) -> EnginePlan:
    group = placed.group
    note_fp8_cache(mode, group)
    transport = None if group.frozen else _transport(mode, colocated)
    check_group(mode, group, transport)
    return EnginePlan(
        name="",
        slots=placed.slots,
        address=None,
        transport=transport,
        colocated=colocated,
        server_flags=engine_flags(mode, trainer, group),
        frozen=group.frozen,
    )


def _transport(mode: Mode, colocated: bool) -> Transport | None:
    if not mode.layout.trainer:
        return None
    if mode.config.weights.update_weight_transport == "disk":
        return "disk"
    return "ipc" if colocated else "broadcast"


def _keeps_full(mode: Mode, bounds_age: bool) -> bool:
    """Tell whether a new group starts each time that as many samples as a group holds have ended."""
    sampling = mode.config.sampling
    if sampling.over_sampling_batch_size or mode.needs.own_rollout:
        return False  # these decide when a group starts
    if bounds_age:
        mode.notes.unused("groups started early would pass the staleness bound", ["partial_rollout"])
        return False
    return sampling.partial_rollout


def _longest_request(mode: Mode) -> int:
    sets = mode.sets
    if sets.longest_prompt and sets.longest_response and not (sets.multi_turn or sets.has_agents):
        return min(sets.longest_prompt + sets.longest_response, mode.context)
    return mode.context
