"""Wraps the plug-ins that the flags name, which have slime's signatures, into the driver's Hooks."""

import asyncio
import copy
import inspect
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from slimerl.compat.plugins import hook, load_function, settle
from slimerl.compat.rollout_function import evaluation_data, evaluation_groups, training_groups
from slimerl.compat.train_data import as_train_dict, samples_from, take_edits
from slimerl.config.options import Config
from slimerl.system.concurrency import in_thread
from slimerl.types.batch import Metrics, RolloutBatch
from slimerl.types.errors import CallFailed, UsageError
from slimerl.types.hooks import EvalResults, FinalRewards, Hooks
from slimerl.types.sample import Group, Sample, Status


def make_hooks(config: Config, args: Namespace, reward_keys: dict[str, str | None]) -> Hooks:
    """`reward_keys` are those of the evaluation sets."""
    paths, slime = config.plugins, _SlimeHooks(config, args, reward_keys)
    reviews = paths.rollout_sample_filter_path or paths.rollout_all_samples_process_path
    shapes = paths.custom_convert_samples_to_train_data_path or paths.custom_reward_post_process_path
    return Hooks(
        args,
        load_function,
        partial(generate, args),
        slime.filter_group if paths.dynamic_sampling_filter_path else None,
        slime.review_groups if reviews else None,
        slime.rollout if paths.rollout_function_path else None,
        slime.evaluate if paths.eval_function_path or paths.rollout_function_path else None,
        slime.log_rollout if paths.custom_rollout_log_function_path else None,
        slime.log_evaluation if paths.custom_eval_rollout_log_function_path else None,
        slime.final_rewards if shapes else None,
        slime.edit_batch if paths.rollout_data_postprocess_path else None,
        slime.weights_written if paths.custom_update_weight_post_write_path else None,
    )


def buffer_filter(args: Any) -> Callable[[list[Group], int], list[Group]] | None:
    return partial(pick, args, None) if (pick := hook(args.buffer_filter_path)) else None


async def generate(args: Any, path: str, sample: Sample, sampling: dict[str, Any], evaluation: bool) -> Group:
    function, arguments = load_function(path), (args, sample, copy.deepcopy(sampling))
    told = {"evaluation": evaluation} if "evaluation" in inspect.signature(function).parameters else {}
    if not sample.response_length:
        sample.tokens = []  # as slime hands it over
    if inspect.iscoroutinefunction(function):
        result = await function(*arguments, **told)
    else:  # it may block, even on a request that this event loop has to answer
        result = await settle(await in_thread(function, *arguments, **told))
    pieces = result if isinstance(result, list) else [result]
    if not pieces or not all(isinstance(piece, Sample) for piece in pieces):
        raise CallFailed(f"it must return a Sample or a list of them, but returned {result!r:.80}")
    for piece in pieces:
        piece.status = Status(piece.status)
    return pieces


class _SlimeHooks:
    def __init__(self, config: Config, args: Namespace, reward_keys: dict[str, str | None]) -> None:
        self.config, self.paths, self.args, self.reward_keys = config, config.plugins, args, reward_keys
        self._one_at_a_time = asyncio.Lock()  # slime never runs two calls of a rollout function at once

    async def filter_group(self, group: Group, needed: bool) -> str | None:
        verdict = await settle(load_function(self.paths.dynamic_sampling_filter_path)(self.args, group))
        keep = getattr(verdict, "keep", verdict) or (needed and getattr(verdict, "keep_when_insufficient", 0))
        return None if keep else str(getattr(verdict, "reason", None) or "rejected")

    async def review_groups(self, kept: list[Group], scored: list[Group], source: Any) -> None:
        if mark := hook(self.paths.rollout_sample_filter_path):
            await settle(mark(self.args, kept))
        if process := hook(self.paths.rollout_all_samples_process_path):
            await settle(process(self.args, scored, source.get_samples))

    async def rollout(self, rollout_id: int, source: Any) -> tuple[list[Group], Metrics]:
        path = str(self.paths.rollout_function_path)
        return training_groups(await self._whole(path, rollout_id, source, evaluation=False), path)

    async def evaluate(self, rollout_id: int, source: Any) -> tuple[EvalResults, Metrics]:
        path = str(self.paths.eval_function_path or self.paths.rollout_function_path)
        output = await self._whole(path, rollout_id, source, evaluation=True)
        return evaluation_groups(output, self.config.evaluation.n_samples_per_eval_prompt)

    def log_rollout(self, rollout_id: int, samples: list[Sample], metrics: Metrics, seconds: float) -> bool:
        function = load_function(self.paths.custom_rollout_log_function_path)
        return function(rollout_id, self.args, samples, metrics, seconds)

    def log_evaluation(self, rollout_id: int, results: EvalResults, metrics: Metrics) -> bool:
        usual = self.config.evaluation.eval_reward_key or self.config.reward.reward_key
        data = evaluation_data(results, dict.fromkeys(results, usual) | self.reward_keys)
        function = load_function(self.paths.custom_eval_rollout_log_function_path)
        return function(rollout_id, self.args, data, metrics)

    def final_rewards(self, samples: list[Sample]) -> FinalRewards:
        convert = hook(self.paths.custom_convert_samples_to_train_data_path)
        if self.config.algorithm.uses_advantages or not convert:
            # A plug-in's own group mean would spread one NaN over the whole group.
            samples = [s for s in samples if isinstance(s.reward, dict) or s.score(None) is not None]
        if not samples:
            return [], [], []
        if convert:
            samples = samples_from(convert(self.args, samples), samples)
            return samples, (rewards := [sample.reward for sample in samples]), rewards
        raw, final = load_function(self.paths.custom_reward_post_process_path)(self.args, samples)
        if not len(raw) == len(final) == len(samples):
            raise UsageError(
                f"--custom-reward-post-process-path must return two lists of {len(samples)} rewards"
            )
        return samples, raw, final

    def edit_batch(self, batch: RolloutBatch, rewards: Any) -> None:
        data = as_train_dict(batch, rewards)
        load_function(self.paths.rollout_data_postprocess_path)(self.args, batch.rollout_id, data)
        take_edits(data, batch.sequences)

    def weights_written(self, folder: Path, engines: list[str]) -> None:
        load_function(self.paths.custom_update_weight_post_write_path)(self.args, str(folder), engines)

    async def _whole(self, path: str, rollout_id: int, source: Any, evaluation: bool) -> Any:
        async with self._one_at_a_time:
            call = in_thread(load_function(path), self.args, rollout_id, source, evaluation=evaluation)
            return await settle(await call)
