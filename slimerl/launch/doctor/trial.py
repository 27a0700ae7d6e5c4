"""Turns a job into its trial: one step on a small model, with the job's layout and none of its files.

The trial's Plan is the job's own with the model exchanged. A new Plan would choose another placement,
offloading and engine settings for so small a model.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slimerl.config.flags import Flags
from slimerl.config.options import OPTIONS, SECTIONS, Config
from slimerl.launch.doctor.small_config import SmallModel
from slimerl.launch.inputs import Inputs
from slimerl.launch.recipe import Recipe, make_recipe
from slimerl.launch.start import Start
from slimerl.plan.hardware import Hardware
from slimerl.plan.plan import GenerationPlan, Plan, TrainerPlan
from slimerl.plan.server_flags import has_draft
from slimerl.system.export_folder import ADAPTER

ROUTES = "rollout_routed_experts"
TOKENS_PER_RANK = 512  # in a micro-batch; so few that a step has several
CACHE_TOKENS = 65536
BUCKETS = 8
RATE = 0.5  # how far the step moves each weight, relative to the size of the weights

# An option that is not listed here does not reach the trial.
KEPT_SECTIONS = ("model", "lora", "cluster", "parallel", "engine", "weights", "faults")
KEPT = (
    "optimizer_cpu_offload",
    "overlap_cpu_optimizer_d2h_h2d",
    "use_rollout_routing_replay",
    "log_probs_chunk_size",
    "debug_single_gpu",
    "custom_megatron_init_path",
    "custom_megatron_before_log_prob_hook_path",
    "custom_megatron_before_train_step_hook_path",
    "custom_update_weight_post_write_path",
)
DROPPED = (  # of the kept sections
    "ref_load",
    "ref_update_interval",
    "train_vision_tower",
    "enable_mtp_training",
    "mtp_loss_scaling_factor",
    "hidden_dropout",
    "rollout_external_engine_addrs",
    "sglang_config",
    "sglang_router_ip",
    "sglang_router_port",
    "update_weight_disk_keep_files",
    "max_weight_staleness",
)
JOBS_TOKENIZER = ("tokenizer-path", "chat-template", "reasoning-parser", "tool-call-parser")  # SGLang's flags


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What a trial runs. `lone_plan` trains the same model on one rank, and is None without a trainer."""

    config: Config
    recipe: Recipe
    plan: Plan
    lone_plan: Plan | None
    gap_limit: float


def kept_options() -> set[str]:
    """Return the names of the job's options that a trial takes over."""
    in_sections = {name for name, option in OPTIONS.items() if option.section in KEPT_SECTIONS}
    return in_sections.union(KEPT).difference(DROPPED)


def make_trial(
    config: Config, plan: Plan, hardware: Hardware, small: SmallModel, folder: Path, disk: Path
) -> Trial:
    """Return the trial of a job. It writes only into `folder`, and the disk transport into `disk`."""
    trial_config = config.without(OPTIONS.keys() - kept_options()).model_copy(update={"model_flags": {}})
    trial_config = trial_config.with_options(_own_options(config, small, folder, disk))
    recipe = make_recipe(trial_config)
    generation = _generation(plan)
    trial_plan = replace(
        plan,
        model=small.architecture,
        source="engines" if generation else "plugin",
        trained_fields={name: cause for name, cause in plan.trained_fields.items() if name == ROUTES},
        trainer=_trainer(plan.trainer, small) if plan.trainer else None,
        generation=generation,
    )
    lone_plan = _lone_plan(trial_config, recipe, hardware, trial_plan) if plan.trainer else None
    gap_limit = (plan.trainer and plan.trainer.max_logprob_gap) or math.inf
    return Trial(
        config=trial_config, recipe=recipe, plan=trial_plan, lone_plan=lone_plan, gap_limit=gap_limit
    )


def start_of(inputs: Inputs) -> Start:
    """Return a trial's start: the small model, and its random adapter if it trains one."""
    start = Start(weights={}, resumed=frozenset(), checkpoint=None, run_id="doctor")
    trainer = inputs.plan.trainer
    if trainer:
        start = replace(start, weights={"policy": inputs.hf_folder})
    if trainer and trainer.lora:
        start = replace(start, base=inputs.hf_folder, initial_adapter=inputs.hf_folder / ADAPTER)
    return start


def left_out(plan: Plan) -> list[str]:
    """Name the parts of a job that its trial does not run."""
    trainer = plan.trainer
    engines = plan.generation.engines if plan.generation else ()
    parts = {
        "the reference": trainer and trainer.reference,
        "the critic": trainer and trainer.critic,
        "the teacher": trainer and trainer.teacher,
        "the MTP layer": trainer and trainer.mtp,
        "images": trainer and trainer.vision_tower,
        "small errors of the gradient, which --fp8-format hides": trainer and trainer.fp8,
        "external engines, whose weights must stay": any(engine.address for engine in engines),
        "frozen engines": any(engine.frozen for engine in engines),
        "the draft model": any(has_draft(engine.server_flags) for engine in engines),
    }
    return [name for name, is_in_the_job in parts.items() if is_in_the_job]


def _own_options(config: Config, small: SmallModel, folder: Path, disk: Path) -> dict[str, Any]:
    model = small.architecture
    return {
        "hf_checkpoint": str(folder / "model"),
        "run_dir": str(folder),
        "update_weight_disk_dir": str(disk),
        "update_weight_buffer_size": min(
            config.weights.update_weight_buffer_size, 2 * model.parameters // BUCKETS
        ),
        "max_engine_restarts": 0,
        "disable_rollout_global_dataset": True,
        "rm_type": "random",
        "num_rollout": 1,
        "rollout_batch_size": 1,
        "n_samples_per_prompt": 2,
        "skip_eval_before_train": True,
        "lr": RATE * model.hidden**-0.5,
        "clip_grad": 1e30,  # the norm is computed, but scales nothing
        # The samples fix their experts. Otherwise rounding would decide near-ties, and differ by layout.
        "use_routing_replay": model.experts > 0 and not config.algorithm.use_rollout_routing_replay,
    }


def _trainer(trainer: TrainerPlan, small: SmallModel) -> TrainerPlan:
    tokens = TOKENS_PER_RANK * small.parallel.context_parallel_size
    return replace(
        trainer,
        parallel=small.parallel,
        packing=replace(trainer.packing, max_tokens=tokens, whole_samples=False, user_set_budget=True),
        steps_per_rollout=1,
        head_start=False,
        old_policy_from=1,
        trains_vision_tower=False,
        reference=False,
        critic=False,
        teacher=False,
        mtp=False,
        max_logprob_gap=None,  # the doctor judges each engine itself
    )


def _generation(plan: Plan) -> GenerationPlan | None:
    """Return the plan of the policy's own engines, or None if the job starts none."""
    if not plan.generation:
        return None
    engines = tuple(
        replace(engine, server_flags=_server_flags(engine.server_flags))
        for engine in plan.generation.engines
        if engine.slots and not engine.frozen
    )
    if not engines:
        return None
    return replace(
        plan.generation, engines=engines, probe_weights=True, remote_teacher=False, updates_drafts=False
    )


def _server_flags(flags: Flags) -> Flags:
    """Return an engine's flags without those of the job's tokenizer and draft, and with a small cache."""
    kept = {name: words for name, words in flags.items() if name not in JOBS_TOKENIZER}
    if has_draft(flags):
        kept = {
            name: words
            for name, words in kept.items()
            if not name.startswith("speculative-") and "draft" not in name
        }
    return {"max-total-tokens": (str(CACHE_TOKENS),)} | kept


def _lone_plan(config: Config, recipe: Recipe, hardware: Hardware, trial: Plan) -> Plan:
    """Plan one rank, with no engine and nothing offloaded, on the trial's model."""
    assert trial.trainer
    sections = [SECTIONS[name].model_fields for name in ("cluster", "parallel")]
    layout = {name for section in sections for name in section} - {"train_env_vars", "kernel_cache_dir"}
    alone = config.without(layout | {"optimizer_cpu_offload", "overlap_cpu_optimizer_d2h_h2d"}).with_options(
        {
            "device": trial.device,
            "actor_num_gpus_per_node": 1,
            "debug_train_only": True,
            "max_tokens_per_gpu": TOKENS_PER_RANK,
        }
    )
    plan = recipe.plan(alone, trial.model, hardware)
    assert plan.trainer
    return replace(plan, trainer=replace(plan.trainer, vision_tower=trial.trainer.vision_tower))
