"""Makes the Plan: the only place where modes interact. A pure function of the options and the hardware.

Its parts, in order: `checks`, `mode` (with `layout`), `trainer_plan`, `generation_plan` and `memory`.
"""

from slimerl.config.architecture import Architecture
from slimerl.config.model_args import check_model_args
from slimerl.config.options import Config
from slimerl.plan.checks import check_options
from slimerl.plan.generation_plan import plan_generation
from slimerl.plan.hardware import Hardware
from slimerl.plan.memory import memory_warnings
from slimerl.plan.mode import Mode, find_mode
from slimerl.plan.plan import Plan, Reservation
from slimerl.plan.trainer_plan import engine_memory_of, memory_of, plan_trainer


def make_plan(config: Config, model: Architecture, hardware: Hardware, asynchronous: bool = False) -> Plan:
    check_options(config, model)
    check_model_args(config.model_flags, model)
    mode = find_mode(config, model, hardware, asynchronous)
    layout, context = mode.layout, mode.context

    trainer = plan_trainer(mode) if layout.trainer else None
    memory = {"trainer": memory_of(mode, trainer)} if trainer else {}
    if layout.engines:
        memory["engine"] = engine_memory_of(mode, trainer)
    generation = plan_generation(mode, trainer, memory) if mode.source == "engines" else None
    warnings = memory_warnings(memory, trainer, generation, mode.device, hardware, mode.longest_sample)
    if trainer:
        warnings += _kl_warnings(mode)
    if trainer and generation and config.batch.num_rollout != 0:
        warnings += _learning_warnings(mode)

    engine_spans_nodes = any(slots[0].bundle != slots[-1].bundle for slots in layout.engines)
    spread = engine_spans_nodes or (trainer is not None and config.cluster.actor_num_nodes > 1)
    return Plan(
        device=mode.device,
        model=model,
        max_context=context,
        replays_sampling=not mode.unreplayed_because,
        deterministic=config.model.deterministic,
        source=mode.source,
        reservation=Reservation(mode.device, layout.bundles, spread, mode.single_gpu),
        trainer=trainer,
        generation=generation,
        memory=memory,
        notes=tuple(mode.notes.lines),
        warnings=tuple(warnings),
    )


def _kl_warnings(mode: Mode) -> list[str]:
    algorithm = mode.config.algorithm
    divides = algorithm.advantage_estimator in ("grpo", "gspo", "cispo") and not (
        algorithm.disable_grpo_std_normalization or algorithm.disable_rewards_normalization
    )
    if algorithm.kl_coef and divides:
        mode.notes.add(
            "--kl-coef is taken from the reward, where slime only logs it. In a group of equal rewards, the "
            "division by their deviation cancels the coefficient; --use-kl-loss does not have that effect"
        )
    if algorithm.kl_in_loss and algorithm.kl_loss_type == "k1":
        return [
            "--kl-loss-type k1 as a loss has a mean gradient of 0, so it adds noise and no pull to the "
            "reference; use k2 or k3"
        ]
    return []


def _learning_warnings(mode: Mode) -> list[str]:
    config, changed, warnings = mode.config, mode.config.changed(), []
    if not mode.truncates_sampling:
        mode.notes.unused("nothing narrows the sampling", "rollout_top_p_max_tokens disable_sampling_replay")
    elif cause := mode.unreplayed_because:
        warnings.append(
            f"top-p or top-k is a mismatch, because of {cause}: engines sample from a truncated "
            "distribution, while the trainer's log-probs are over the whole vocabulary"
        )
    else:
        limit = config.sampling.rollout_top_p_max_tokens
        mode.notes.add(
            f"top-p and top-k are replayed in the trainer; top-p alone keeps {limit} tokens at most"
        )
        if changed & {"custom_generate_function_path", "rollout_function_path"}:
            warnings.append(
                "top-p or top-k is a mismatch in a plug-in's own requests, though not in an Episode"
            )
    by_group = config.algorithm.advantage_estimator not in ("ppo", "reinforce_plus_plus")
    other_signal = changed & {
        *("disable_rewards_normalization", "use_opd", "loss_type"),
        *("custom_reward_post_process_path", "custom_convert_samples_to_train_data_path"),
    }
    if config.batch.n_samples_per_prompt == 1 and by_group and not other_signal:
        warnings.append("--n-samples-per-prompt is 1, so each advantage is 0 and nothing is learned")
    return warnings
