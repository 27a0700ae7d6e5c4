"""Reads and checks all that a run needs from the user, before anything starts."""

from argparse import Namespace
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from slimerl.agents.runner import check_agent
from slimerl.compat.args import plugin_args
from slimerl.compat.hooks import buffer_filter, make_hooks
from slimerl.compat.plugins import check_plugin, check_plugins, hook, load_function
from slimerl.config.eval_sets import EvalSet, eval_sets
from slimerl.config.hub import local_folder
from slimerl.config.options import Config
from slimerl.data.chat_format import TemplateFormat
from slimerl.data.dumps import load_dump
from slimerl.data.prompts import PromptSet, overlap
from slimerl.data.source import PromptSource
from slimerl.data.tokenizer import has_tokenizer, load_tokenizer
from slimerl.launch.outputs import check_outputs
from slimerl.plan.plan import Plan
from slimerl.rewards.scorer import check_builtin
from slimerl.types.errors import UsageError, log
from slimerl.types.hooks import Hooks

ENGINE_MARGIN = 8  # SGLang refuses a prompt that comes this close to the end of the context


@dataclass(frozen=True)
class Inputs:
    config: Config
    plan: Plan
    args: Namespace
    hooks: Hooks
    hf_folder: Path
    tokenizer: Any
    prompts: PromptSet | None
    eval_sets: list[tuple[EvalSet, PromptSet]]
    num_rollout: int
    total_steps: int = 0  # of the optimizer

    def new_source(self) -> Any:
        config = self.config
        if custom := hook(config.plugins.data_source_path):
            return custom(self.args)
        pick = buffer_filter(self.args)
        return PromptSource(self.prompts, config.data, config.batch.n_samples_per_prompt, pick)


def read_inputs(config: Config, plan: Plan) -> Inputs:
    """A dry run downloads no weights, and makes do with a checkpoint folder that has only config.json."""
    dry = config.debug.dry_run
    if config.model.transformer_impl == "transformer_engine" and not find_spec("transformer_engine"):
        raise UsageError("--transformer-impl transformer_engine needs the extra slimerl[te]")
    check_plugins(config)
    folder = local_folder(config.model.hf_checkpoint, weights=not dry)
    args = plugin_args(config, **resolved_options(config, plan))
    reads_prompts = bool(config.data.prompt_data) and plan.source != "replay"
    reads_prompts &= not (config.plugins.data_source_path or config.data.disable_rollout_global_dataset)
    tokenizer = None
    if dry and not has_tokenizer(folder):
        log.info(f"{folder} has no tokenizer, so no prompt is rendered or measured")
    elif reads_prompts or plan.generation:
        tokenizer = load_tokenizer(str(folder))
    supervised = plan.source == "supervised"
    own_generation = bool(config.changed() & {"custom_generate_function_path", "rollout_function_path"})
    if for_agent := bool(config.agent.name and plan.generation):
        check_agent(config.agent, load_function)
        if tokenizer:
            TemplateFormat(tokenizer, config.data.apply_chat_template_kwargs, frozenset())
    longest = plan.model.longest_context
    room = plan.max_context if supervised else min(plan.max_context - 1, longest - ENGINE_MARGIN)
    prompts = None
    if reads_prompts:
        limit = min(config.data.rollout_max_prompt_len or room, room)
        prompts = PromptSet(config.data, tokenizer, limit, supervised, own_generation, for_agent=for_agent)
        if plan.source == "engines":
            _check_reward(config, prompts, "--label-key")

    sets = []
    for spec in eval_sets(config) if plan.generation else ():
        for option in ("custom_rm_path", "custom_generate_function_path"):
            if path := getattr(spec, option):
                check_plugin(option, path)
        if (spec.max_context_len or 0) > longest:
            raise UsageError(
                f"the evaluation set {spec.name} has a context above the model's {longest} positions"
            )
        limit = spec.max_context_len - 1 if spec.max_context_len else room
        for_plugin = own_generation or bool(spec.custom_generate_function_path)
        limit = min(spec.max_prompt_len or limit, limit)
        held_out = PromptSet(
            spec.data, tokenizer, limit, False, for_plugin, True, for_agent and not for_plugin
        )
        _check_reward(config, held_out, f"label_key for the evaluation set {spec.name}", spec)
        sets.append((spec, held_out))
        if prompts and (shared := overlap(prompts, held_out)):
            log.warning(f"{shared} prompts of the evaluation set {spec.name} also occur in the training set")

    num_rollout = config.batch.num_rollout
    hooks = make_hooks(config, args, {spec.name: spec.reward_key for spec, _ in sets})
    inputs = Inputs(config, plan, args, hooks, folder, tokenizer, prompts, sets, num_rollout or 0)
    if num_rollout is None:
        rows = len(inputs.new_source()) * (config.batch.num_epoch or 0)
        num_rollout = -(-rows // (config.batch.rollout_batch_size or 1))
    args.num_rollout = num_rollout
    check_outputs(config, num_rollout, writes_weights=plan.trainer is not None)
    return replace(inputs, num_rollout=num_rollout, total_steps=_total_steps(config, plan, num_rollout))


def _total_steps(config: Config, plan: Plan, rollouts: int) -> int:
    if plan.trainer is None or plan.source != "replay" or plan.trainer.steps_per_rollout:
        return rollouts * ((plan.trainer and plan.trainer.steps_per_rollout) or 1)
    optimizer, size = config.optimizer, config.batch.global_batch_size or 1
    if optimizer.lr_decay_iters or optimizer.lr_is_constant:
        return rollouts  # the schedule does not depend on it
    # A replay has as many steps as its dumps fill.
    try:
        return sum(max(1, len(load_dump(config.replayed(i))) // size) for i in range(rollouts))
    except UsageError as error:
        raise UsageError(f"{error}; its steps are counted unless --lr-decay-iters is given") from None


def resolved_options(config: Config, plan: Plan) -> dict[str, Any]:
    """What the Plan chose for options that were left open."""
    values: dict[str, Any] = {"device": plan.device}
    if trainer := plan.trainer:
        samples = (config.batch.rollout_batch_size or 0) * config.batch.n_samples_per_prompt
        per_step = samples // (trainer.steps_per_rollout or 1)
        values |= {
            "actor_num_nodes": (nodes := trainer.slots[-1].bundle + 1),
            "actor_num_gpus_per_node": len(trainer.slots) // nodes,
            "offload_train": trainer.offload,
            "max_tokens_per_gpu": trainer.packing.max_tokens // trainer.parallel.context_parallel_size,
            "global_batch_size": config.batch.global_batch_size or per_step or None,
            "max_logprob_gap": trainer.max_logprob_gap,
            "max_restarts": trainer.max_restarts,
        }
    if generation := plan.generation:
        values |= {
            "rollout_num_gpus": generation.devices,
            "colocate": generation.engines[0].colocated,
            "offload_rollout": generation.offload,
            "max_weight_staleness": generation.staleness,
        }
    return values


def _check_reward(config: Config, prompts: PromptSet, label_option: str, spec: EvalSet | None = None) -> None:
    """Of the training prompts, or of the evaluation set `spec`."""
    changed = config.changed() | {name for name, value in (vars(spec) if spec else {}).items() if value}
    own = "eval_function_path" if spec else "pure_distillation"
    if changed & {"custom_rm_path", "rollout_function_path", own}:
        return
    chosen = spec and (spec.metadata_overrides.get("rm_type") or spec.rm_type)
    for kind in {chosen} if chosen else {each or config.reward.rm_type for each in prompts.rm_types}:
        if kind:
            check_builtin(kind, config.reward)
        if "custom_generate_function_path" in changed:  # it may set the reward or the label itself
            continue
        if not kind and config.agent.name:
            continue
        if not kind and not config.algorithm.use_opd:
            raise UsageError("no reward is set: give --rm-type or --custom-rm-path")
        if kind and not kind.endswith(("random", "remote_rm", "gpqa")) and not prompts.has_labels:
            raise UsageError(f"--rm-type {kind} needs labels: name their column with {label_option}")
