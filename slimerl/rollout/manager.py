"""The rollout manager: makes each rollout's groups, and each evaluation's, by the source that the Plan names."""

import asyncio
from argparse import Namespace
from collections import defaultdict
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from slimerl.compat.rollout_function import evaluation_groups, training_groups
from slimerl.concurrency import in_thread, together
from slimerl.config.eval_sets import EvalSet
from slimerl.config.options import Config
from slimerl.config.plan import Plan
from slimerl.data.dumps import load_dump
from slimerl.data.ledger import Ledger, RolloutSource
from slimerl.data.prompts import PromptSet
from slimerl.data.sample import Group, Sample
from slimerl.errors import SlimerlError
from slimerl.plugins import load_function, settle
from slimerl.rewards.scorer import Scorer
from slimerl.rollout.attempt import Attempt, Recipe, stamp
from slimerl.rollout.collector import Rollout, collect
from slimerl.rollout.dispatcher import Dispatcher, Scope
from slimerl.rollout.episode import SETTING, Setting
from slimerl.rollout.teacher import Teacher

MANAGER: ContextVar["RolloutManager"] = ContextVar("manager")  # for slime's functions, which take only `args`


class RolloutManager:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        args: Namespace,
        ledger: Ledger,
        eval_sets: list[tuple[EvalSet, PromptSet]],
        dispatcher: Dispatcher | None,
    ) -> None:
        self.config, self.plan, self.args, self.ledger = config, plan, args, ledger
        self.eval_sets, self.dispatcher = eval_sets, dispatcher
        self.loop, self.scorer, self.teacher = asyncio.get_running_loop(), Scorer(config.reward, args), None
        if plan.generation and plan.generation.remote_teacher:
            self.teacher = Teacher(
                str(config.reward.rm_url), config.engine.sglang_router_request_timeout_secs
            )
        self._one_at_a_time = asyncio.Lock()  # slime never runs two calls of a rollout function at once
        options = config.sampling
        sampling = {
            "temperature": options.rollout_temperature,
            "top_p": options.rollout_top_p,
            "top_k": options.rollout_top_k,
            "max_new_tokens": options.rollout_max_response_len,
            "stop": list(options.rollout_stop) or None,
            "stop_token_ids": list(options.rollout_stop_token_ids) or None,
            "skip_special_tokens": options.rollout_skip_special_tokens,
            "no_stop_trim": True,  # the text should show the tokens that are trained
            "spaces_between_special_tokens": False,
        }
        setting = Setting(dispatcher, plan.max_context, config.algorithm.use_rollout_routing_replay)
        self.recipe = Recipe(
            args,
            setting,
            sampling,
            config.plugins.custom_generate_function_path,
            self._score,
            config.reward.group_rm,
        )

    async def generate(self, rollout_id: int) -> Rollout:
        if self.plan.source == "replay":
            path = str(self.config.debug.load_debug_rollout_data).replace("{rollout_id}", str(rollout_id))
            groups = defaultdict(list)
            for sample in (samples := await in_thread(load_dump, path)):
                groups[sample.group_index].append(sample)
            return Rollout(list(groups.values()), order=samples)
        if self.plan.source == "supervised":
            return Rollout(self.ledger.draw(rollout_id, self.config.batch.rollout_batch_size or 0))
        path = self.config.plugins.rollout_function_path
        rollout = await self._in_time(
            f"rollout {rollout_id}", self._custom(path, rollout_id) if path else self.collect(rollout_id)
        )
        rollout.metrics |= self.scorer.take_metrics()
        return rollout

    async def collect(self, rollout_id: int) -> Rollout:
        staleness = self.plan.generation.staleness if self.plan.generation else 0
        # The synchronous loop keeps partial rollouts however old they are.
        return await collect(
            self.config, self.recipe, self.ledger, rollout_id, rollout_id - staleness if staleness else None
        )

    @property
    def evaluates(self) -> bool:
        plugins = self.config.plugins
        custom = plugins.eval_function_path or (
            plugins.rollout_function_path and self.config.evaluation.eval_interval
        )
        return bool(self.plan.generation and (self.eval_sets or custom))

    async def evaluate(self, rollout_id: int) -> tuple[dict[str, list[Group]], dict[str, float]]:
        """Each set's groups, and further metrics."""
        if path := self.config.plugins.eval_function_path or self.config.plugins.rollout_function_path:
            output = await self._in_time("the evaluation", self._call(path, rollout_id, evaluation=True))
            return evaluation_groups(output, self.config.evaluation.n_samples_per_eval_prompt)
        results = await self._in_time("the evaluation", self.evaluate_sets())
        failures = (
            self.scorer.take_metrics()
            if not self.plan.generation or not self.plan.generation.staleness
            else {}
        )
        return results, {
            name.replace("rollout/", "eval/"): count for name, count in failures.items() if count
        }

    async def evaluate_sets(self) -> dict[str, list[Group]]:
        results = await together(self._evaluate(*each) for each in self.eval_sets)
        return {spec.name: groups for (spec, _), groups in zip(self.eval_sets, results, strict=True)}

    async def _evaluate(self, spec: EvalSet, prompts: PromptSet) -> list[Group]:
        recipe = replace(
            self.recipe,
            setting=Setting(self.dispatcher, spec.max_context_len or self.plan.max_context),
            sampling=self.recipe.sampling | spec.sampling,
            generate_path=spec.custom_generate_function_path or self.recipe.generate_path,
            score=self._reward,
            evaluation=True,
        )
        attempts = []
        for row in range(len(prompts)):
            if prompt := prompts.sample(row):
                prompt.group_index, prompt.custom_rm_path = row, spec.custom_rm_path
                prompt.metadata |= (
                    {"rm_type": spec.rm_type} if spec.rm_type else {}
                ) | spec.metadata_overrides
                group = [
                    replace(prompt.copy(), index=row * spec.n_samples + i) for i in range(spec.n_samples)
                ]
                attempts.append(Attempt(group, recipe, Scope()))
        return [attempt.samples for attempt in await together(attempt.run() for attempt in attempts)]

    async def _score(self, samples: list[Sample]) -> None:
        await together(
            [self._reward(samples), *(self.teacher.score(sample) for sample in samples if self.teacher)]
        )

    async def _reward(self, samples: list[Sample]) -> None:
        for sample in samples if self.config.algorithm.use_opd else ():  # distillation needs no reward
            named = self.config.reward.rm_type, self.config.reward.custom_rm_path, sample.custom_rm_path
            if sample.reward is None and not any(named) and "rm_type" not in sample.metadata:
                sample.reward = 0.0
        await self.scorer.score(samples)

    async def _custom(self, path: str, rollout_id: int) -> Rollout:
        version = self.dispatcher.fleet.version if self.dispatcher else rollout_id
        rollout = Rollout(*training_groups(await self._call(path, rollout_id, evaluation=False), path))
        for sample in rollout.samples:
            stamp(sample, version)
        if self.teacher:
            await together(map(self.teacher.score, rollout.samples))
        return rollout

    async def _call(self, path: str, rollout_id: int, evaluation: bool) -> Any:
        SETTING.set(self.recipe.setting)
        source = RolloutSource(self.ledger, rollout_id)
        async with self._one_at_a_time:
            return await settle(
                await in_thread(load_function(path), self.args, rollout_id, source, evaluation=evaluation)
            )

    async def _in_time[T](self, what: str, work: Awaitable[T]) -> T:
        MANAGER.set(self)
        seconds = self.config.faults.rollout_timeout
        try:
            async with asyncio.timeout(seconds) as deadline:
                return await work
        except TimeoutError:
            if not deadline.expired():
                raise
            raise SlimerlError(f"{what} did not finish within --rollout-timeout {seconds:g} s") from None

    async def close(self) -> None:
        await self.scorer.close()
        if self.teacher:
            await self.teacher.client.close()
