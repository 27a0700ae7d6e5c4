"""Makes the Plan. This package is the only place where a run's modes interact.

The Plan is a pure function of the options, the model, the hardware and the workload. It reads no file,
and knows a plug-in only by its Needs.
"""

from slimerl.config.architecture import Architecture
from slimerl.config.model_args import check_model_args
from slimerl.config.options import Config
from slimerl.plan.checks import check_options
from slimerl.plan.generation_plan import plan_generation
from slimerl.plan.hardware import Hardware
from slimerl.plan.memory import memory_warnings
from slimerl.plan.mode import Mode, find_mode
from slimerl.plan.plan import SAMPLING_MASKS, Plan, Reservation
from slimerl.plan.sizing import engine_memory_of, trainer_memory_of
from slimerl.plan.trainer_plan import plan_trainer
from slimerl.plan.unused import note_unused
from slimerl.plan.workload import Workload


def make_plan(
    config: Config, model: Architecture, hardware: Hardware, workload: Workload, asynchronous: bool = False
) -> Plan:
    """Return the Plan of a run, or raise a UsageError that says why it cannot run."""
    check_options(config, model)
    check_model_args(config.model_flags, model)
    mode = find_mode(config, model, hardware, workload, asynchronous)
    note_unused(mode, workload.unused)
    if mode.layout.colocated and not config.cluster.colocate:
        mode.notes.add("no GPUs are set aside for engines, so they take turns with the trainer")

    trainer = plan_trainer(mode) if mode.layout.trainer else None
    memory = {}
    if trainer:
        memory["trainer"] = trainer_memory_of(mode, trainer)
    if mode.layout.engines:
        memory["engine"] = engine_memory_of(mode, trainer)
    generation = plan_generation(mode, trainer) if mode.source == "engines" else None

    warnings = memory_warnings(
        memory, trainer, generation, device=mode.device, hardware=hardware, longest_sample=mode.longest_sample
    )
    if trainer:
        warnings += _kl_warnings(config)
    if trainer and generation and config.batch.num_rollout != 0:
        warnings += _sampling_warnings(mode)

    replays_sampling = _why_not_replayed(mode) is None
    return Plan(
        device=mode.device,
        model=model,
        max_context=mode.context,
        lengths=mode.lengths,
        replays_sampling=replays_sampling,
        trained_fields=_trained_fields(mode, replays_sampling),
        keeps_samples=mode.needs.all_samples,
        deterministic=config.model.deterministic,
        source=mode.source,
        reservation=_reservation(mode),
        trainer=trainer,
        generation=generation,
        memory=memory,
        notes=tuple(mode.notes.lines),
        warnings=tuple(warnings),
    )


def _reservation(mode: Mode) -> Reservation:
    trainer_spans_nodes = bool(mode.layout.trainer) and mode.config.cluster.actor_num_nodes > 1
    return Reservation(
        device=mode.device,
        bundles=mode.layout.bundles,
        spread=trainer_spans_nodes or mode.layout.engine_spans_nodes,
        single_gpu=mode.single_gpu,
    )


def _trained_fields(mode: Mode, replays_sampling: bool) -> dict[str, str]:
    """Return the optional fields of a sample that travel to the trainer, each with what requires it."""
    algorithm = mode.config.algorithm
    fields = {}
    if replays_sampling:
        fields[SAMPLING_MASKS] = ""
    if mode.needs.train_metadata:
        fields["train_metadata"] = ""
    if algorithm.use_tis or algorithm.use_rollout_logprobs:
        fields["rollout_log_probs"] = "importance sampling"
    elif mode.needs.engine_log_probs:
        fields["rollout_log_probs"] = mode.needs.cause_of("engine_log_probs")
    if algorithm.use_opd and not algorithm.opd_teacher_load:
        fields["teacher_log_probs"] = "--use-opd"
    if algorithm.use_rollout_routing_replay:
        fields["rollout_routed_experts"] = "--use-rollout-routing-replay"
    return fields


def _why_not_replayed(mode: Mode) -> str | None:
    """Return why the trainer cannot replay top-p and top-k, or None if it can."""
    if mode.config.sampling.disable_sampling_replay:
        return "--disable-sampling-replay"
    engine_flags = [engine.group.flags for engine in mode.layout.engines if not engine.group.frozen]
    if not engine_flags:
        engine_flags = [mode.config.server_flags]
    if any("speculative-algorithm" in flags for flags in engine_flags):
        return "--sglang-speculative-algorithm"
    if mode.needs.own_batches:
        return mode.needs.cause_of("own_batches")
    if mode.needs.full_logits:
        return mode.needs.cause_of("full_logits")
    return None


def _kl_warnings(config: Config) -> list[str]:
    if config.algorithm.kl_in_loss and config.algorithm.kl_loss_type == "k1":
        return [
            "--kl-loss-type k1 as a loss has a mean gradient of 0, so it adds noise and no pull to the "
            "reference; use k2 or k3"
        ]
    return []


def _sampling_warnings(mode: Mode) -> list[str]:
    """Note that top-p and top-k are replayed, or return a warning where the trainer cannot do so."""
    if not mode.sets.truncates_sampling:
        replay_options = ["rollout_top_p_max_tokens", "disable_sampling_replay"]
        mode.notes.unused("nothing narrows the sampling", replay_options)
        return []
    if cause := _why_not_replayed(mode):
        return [
            f"top-p or top-k is a mismatch, because of {cause}: engines sample from a truncated "
            "distribution, while the trainer's log-probs are over the whole vocabulary"
        ]
    limit = mode.config.sampling.rollout_top_p_max_tokens
    mode.notes.add(f"top-p and top-k are replayed in the trainer; top-p alone keeps {limit} tokens at most")
    if mode.needs.own_requests:
        return [
            f"top-p or top-k is a mismatch if {mode.needs.cause_of('own_requests')} sends requests to the "
            "engines itself; what it samples through policy.generate or an Episode is replayed"
        ]
    return []
