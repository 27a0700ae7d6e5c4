"""Reads and checks all that a run needs from the user, before anything starts."""

import math
from argparse import Namespace
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from slimerl.checkpoint.best import Criterion
from slimerl.checkpoint.folders import Checkpoint, groups_after
from slimerl.compat.args import plugin_args
from slimerl.compat.hooks import buffer_filter, make_hooks
from slimerl.compat.plugins import check_plugins, hook
from slimerl.config.hub import local_folder
from slimerl.config.options import Config
from slimerl.config.sets import SetSpec
from slimerl.data.mixture import MixedSource, draws_to_cover, shares
from slimerl.data.prompts import Prompts
from slimerl.data.source import PromptSource
from slimerl.data.tokenizer import has_tokenizer, load_tokenizer, with_template
from slimerl.launch.keep_best import choose_criterion
from slimerl.launch.length import count_steps, loaded_checkpoint, rollouts_to_train, with_saved_decay
from slimerl.launch.outputs import check_outputs
from slimerl.launch.recipe import Recipe
from slimerl.launch.sandbox_check import prepare_sandboxes
from slimerl.launch.set_rows import open_sets, reads_training_rows, validates
from slimerl.plan.plan import Plan
from slimerl.rewards.judge import read_judge_template
from slimerl.rollout.sets import RunSets
from slimerl.types.errors import UsageError, log
from slimerl.types.hooks import Hooks


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Holds a run's options, model files, plug-ins and rows, all checked."""

    config: Config
    plan: Plan
    recipe: Recipe
    args: Namespace
    hooks: Hooks
    hf_folder: Path
    tokenizer: Any
    sets: RunSets
    num_rollout: int
    total_steps: int = 0  # the optimizer steps of the whole run
    loaded: Checkpoint | None = None  # the checkpoint that --load resumes
    criterion: Criterion | None = None  # of --keep-best

    @property
    def prompts(self) -> list[Prompts]:
        """The rows of each training set. It is empty if the run reads none."""
        return [prompt_set.prompts for prompt_set in self.sets.training if prompt_set.prompts]

    @property
    def _specs(self) -> list[SetSpec]:
        return [prompt_set.spec for prompt_set in self.sets.training]

    def new_source(self) -> Any:
        """Return a data source that stands at the start of the prompts."""
        config = self.config
        source_class = hook(config.plugins.data_source_path)
        if source_class:
            return source_class(self.args)
        group_size = config.batch.n_samples_per_prompt
        pick = buffer_filter(self.args)
        if not self.prompts:
            return PromptSource(None, config.data, group_size, pick)
        if self._specs[0].from_flags:
            return PromptSource(self.prompts[0], self._specs[0].data, group_size, pick)
        return MixedSource(list(zip(self._specs, self.prompts, strict=True)), config.data, group_size, pick)

    def describe_passes(self) -> list[str]:
        """Return a line for each training set, which says how often the whole run goes through it."""
        draws = groups_after(self.num_rollout, self.config.batch.rollout_batch_size or 0, self.loaded)
        weights = self._fixed_weights()
        if not (self.prompts and draws and weights):
            return []
        lines = []
        for spec, prompts, share in zip(self._specs, self.prompts, shares(weights), strict=True):
            name = spec.title if spec.from_flags else spec.name
            # Rounded down, so that a set with rows left over never shows a whole pass.
            passes = math.floor(100 * draws * share / len(prompts)) / 100
            lines.append(
                f"data: {passes:,.2f} passes over the {len(prompts):,} rows of {name}, "
                f"in {self.num_rollout:,} rollouts"
            )
        return lines

    def draws_for_epochs(self, epochs: int) -> int:
        """Count the groups that it takes to draw every row of every set at least `epochs` times."""
        if not self.prompts:
            return epochs * len(self.new_source())
        rows = [epochs * len(prompts) for prompts in self.prompts]
        return draws_to_cover(rows, self._fixed_weights())

    def _fixed_weights(self) -> list[float]:
        """Return the weight of each training set, or an empty list if any weight changes during the run."""
        weights = [spec.weight for spec in self._specs if not callable(spec.weight)]
        return weights if len(weights) == len(self._specs) else []


def read_inputs(config: Config, plan: Plan, recipe: Recipe) -> Inputs:
    """Read the tokenizer and the rows, load slime's hooks, and count the rollouts.

    A dry run downloads no weights, and makes do with a checkpoint folder that has only config.json.
    """
    if config.model.transformer_impl == "transformer_engine" and not find_spec("transformer_engine"):
        raise UsageError("--transformer-impl transformer_engine needs the extra slimerl[te]")
    check_plugins(config)
    loaded = loaded_checkpoint(config) if plan.trainer else None
    config = with_saved_decay(config, loaded)
    folder = local_folder(config.model.hf_checkpoint, weights=not config.debug.dry_run)
    args = plugin_args(config, **resolved_options(config, plan))

    tokenizer = None
    if config.debug.dry_run and not has_tokenizer(folder):
        log.info(f"{folder} has no tokenizer, so no prompt is rendered or measured")
    elif plan.generation or validates(plan, recipe.sets) or reads_training_rows(config, plan, recipe.sets):
        tokenizer = with_template(load_tokenizer(str(folder)), config.data.chat_template)
    if config.reward.judge_url and plan.generation:
        read_judge_template(config.reward)
    sets = open_sets(config, plan, recipe.sets, tokenizer)
    if plan.generation:
        prepare_sandboxes(config, sets)

    reward_keys = {prompt_set.spec.name: prompt_set.spec.reward_key for prompt_set in sets.evaluation}
    hooks = make_hooks(config, args, reward_keys)
    inputs = Inputs(
        config=config,
        plan=plan,
        recipe=recipe,
        args=args,
        hooks=hooks,
        hf_folder=folder,
        tokenizer=tokenizer,
        sets=sets,
        num_rollout=config.batch.num_rollout or 0,
        loaded=loaded,
        criterion=choose_criterion(config, plan, sets.evaluation, hooks),
    )
    num_rollout = config.batch.num_rollout
    if num_rollout is None:
        draws = inputs.draws_for_epochs(config.batch.num_epoch or 0)
        num_rollout = rollouts_to_train(draws, config, loaded)
    args.num_rollout = num_rollout
    args.start_rollout_id = loaded.rollout_id + 1 if loaded else 0
    check_outputs(config, num_rollout, writes_weights=plan.trainer is not None)
    total_steps = count_steps(config, plan, num_rollout, loaded)
    return replace(inputs, num_rollout=num_rollout, total_steps=total_steps)


def resolved_options(config: Config, plan: Plan) -> dict[str, Any]:
    """Return what the Plan chose for the options that were left open."""
    values: dict[str, Any] = {"device": plan.device}
    trainer = plan.trainer
    if trainer:
        samples = (config.batch.rollout_batch_size or 0) * config.batch.n_samples_per_prompt
        per_step = samples // (trainer.steps_per_rollout or 1)
        nodes = trainer.slots[-1].bundle + 1
        values |= {
            "actor_num_nodes": nodes,
            "actor_num_gpus_per_node": len(trainer.slots) // nodes,
            "offload_train": trainer.offload,
            "max_tokens_per_gpu": trainer.packing.max_tokens // trainer.parallel.context_parallel_size,
            "global_batch_size": config.batch.global_batch_size or per_step or None,
            "max_logprob_gap": trainer.max_logprob_gap,
            "max_restarts": trainer.max_restarts,
        }
    generation = plan.generation
    if generation:
        values |= {
            "rollout_num_gpus": generation.devices,
            "colocate": generation.engines[0].colocated,
            "offload_rollout": generation.offload,
            "max_weight_staleness": generation.staleness,
        }
    return values
