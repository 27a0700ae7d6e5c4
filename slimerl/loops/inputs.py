"""Reads and checks all that a run needs from the user, before anything starts."""

import logging
import os
from argparse import Namespace
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from slimerl.compat.args import plugin_args
from slimerl.config.checks import longest_context
from slimerl.config.eval_sets import EvalSet, eval_sets
from slimerl.config.hub import local_folder
from slimerl.config.options import Config, flag
from slimerl.config.plan import Plan
from slimerl.data.prompts import PromptSet, overlap
from slimerl.data.source import PromptSource
from slimerl.data.tokenizer import load_tokenizer
from slimerl.errors import UsageError
from slimerl.plugins import check_plugin, check_plugins, hook
from slimerl.rewards.scorer import Scorer

log = logging.getLogger("slimerl")

ENGINE_MARGIN = 8  # SGLang refuses a prompt that comes this close to the end of the context


@dataclass(frozen=True)
class Inputs:
    config: Config
    plan: Plan
    args: Namespace
    hf_folder: Path
    tokenizer: Any
    prompts: PromptSet | None
    eval_sets: list[tuple[EvalSet, PromptSet]]
    num_rollout: int

    def new_source(self) -> Any:
        config = self.config
        if custom := hook(config.plugins.data_source_path):
            return custom(self.args)
        pick = hook(config.plugins.buffer_filter_path)
        return PromptSource(
            self.prompts,
            config.data,
            config.batch.n_samples_per_prompt,
            pick and (lambda buffer, count: pick(self.args, None, buffer, count)),
        )


def read_inputs(config: Config, plan: Plan) -> Inputs:
    if config.model.transformer_impl == "transformer_engine" and not find_spec("transformer_engine"):
        raise UsageError("--transformer-impl transformer_engine needs the extra slimerl[te]")
    check_plugins(config)
    _check_outputs(config)
    folder = local_folder(config.model.hf_checkpoint)
    args = plugin_args(config, **resolved_options(config, plan))
    reads_prompts = bool(config.data.prompt_data) and plan.source != "replay"
    reads_prompts &= not (config.plugins.data_source_path or config.data.disable_rollout_global_dataset)
    tokenizer = load_tokenizer(str(folder)) if reads_prompts or plan.generation else None
    supervised = plan.source == "supervised"
    room = (
        plan.max_context
        if supervised
        else min(plan.max_context - 1, longest_context(plan.model) - ENGINE_MARGIN)
    )
    prompts = None
    if reads_prompts:
        prompts = PromptSet(
            config.data, tokenizer, min(config.data.rollout_max_prompt_len or room, room), supervised
        )
        _check_reward(config, plan, args, prompts)

    sets = []
    for spec in eval_sets(config) if plan.generation else ():
        for option in ("custom_rm_path", "custom_generate_function_path"):
            if path := getattr(spec, option):
                check_plugin(option, path)
        limit = spec.max_context_len - 1 if spec.max_context_len else room
        sets.append((spec, PromptSet(spec.data, tokenizer, min(spec.max_prompt_len or limit, limit))))
        if prompts and (shared := overlap(prompts, sets[-1][1])):
            log.warning(f"{shared} prompts of the evaluation set {spec.name} also occur in the training set")

    num_rollout = config.batch.num_rollout
    inputs = Inputs(config, plan, args, folder, tokenizer, prompts, sets, num_rollout or 0)
    if num_rollout is None:
        if not config.batch.rollout_batch_size or plan.source == "replay":
            raise UsageError("a replay needs --num-rollout")
        rows = len(inputs.new_source()) * (config.batch.num_epoch or 0)
        num_rollout = -(-rows // config.batch.rollout_batch_size)
    args.num_rollout = num_rollout
    return replace(inputs, num_rollout=num_rollout)


def resolved_options(config: Config, plan: Plan) -> dict[str, Any]:
    """What the Plan chose for options that were left open."""
    values: dict[str, Any] = {"device": plan.device}
    if trainer := plan.trainer:
        samples = (config.batch.rollout_batch_size or 0) * config.batch.n_samples_per_prompt
        values |= {
            "actor_num_nodes": (nodes := trainer.slots[-1].bundle + 1),
            "actor_num_gpus_per_node": len(trainer.slots) // nodes,
            "offload_train": trainer.offload,
            "max_tokens_per_gpu": trainer.packing.max_tokens // trainer.parallel.context_parallel_size,
            "global_batch_size": config.batch.global_batch_size
            or samples // (trainer.steps_per_rollout or 1)
            or None,
            "max_logprob_gap": trainer.max_logprob_gap,
            "max_restarts": trainer.max_restarts,
        }
    if generation := plan.generation:
        values |= {
            "rollout_num_gpus": sum(len(engine.slots) or 1 for engine in generation.engines),
            "colocate": generation.engines[0].colocated,
            "offload_rollout": generation.offload,
            "max_weight_staleness": generation.staleness,
        }
    return values


def _check_reward(config: Config, plan: Plan, args: Namespace, prompts: PromptSet) -> None:
    Scorer(config.reward, args)
    own = {"custom_rm_path", "rollout_function_path", "custom_generate_function_path"} & config.changed()
    first = next(filter(None, map(prompts.sample, range(min(len(prompts), 100)))), None)
    if plan.source != "engines" or own or first is None or "rm_type" in first.metadata:
        return
    kind = config.reward.rm_type
    if not kind and not config.algorithm.use_opd:
        raise UsageError("no reward is set: give --rm-type or --custom-rm-path")
    if kind and not kind.endswith(("random", "remote_rm", "gpqa")) and not config.data.label_key:
        raise UsageError(f"--rm-type {kind} needs labels: name their column with --label-key")


def _check_outputs(config: Config) -> None:
    options = config.flat()
    for name in ("save", "save_hf", "run_dir", "update_weight_disk_dir"):
        if options[name]:
            path = Path(options[name]).resolve()
            nearest = next(each for each in (path, *path.parents) if each.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise UsageError(
                    f"{flag(name)} {options[name]}: {nearest} is not a folder that can be written"
                )
    for name in ("hf_checkpoint", "ref_load", "opd_teacher_load"):
        if (
            options["save_hf"]
            and options[name]
            and Path(options["save_hf"]).resolve() == Path(options[name]).resolve()
        ):
            raise UsageError(f"--save-hf would overwrite {flag(name)}")
