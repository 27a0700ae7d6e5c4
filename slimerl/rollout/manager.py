"""The rollout manager: makes the groups of each rollout and evaluation, by the source that the Plan names."""

import asyncio
import inspect
from argparse import Namespace
from collections import defaultdict
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from slimerl.compat.rollout_function import evaluation_groups, training_groups
from slimerl.concurrency import in_thread, together
from slimerl.config.eval_sets import EvalSet
from slimerl.config.options import Config
from slimerl.config.plan import Plan
from slimerl.data.dumps import load_dump
from slimerl.data.ledger import Ledger, RolloutSource
from slimerl.data.prompts import PromptSet
from slimerl.data.sample import Group, Sample, Status
from slimerl.errors import SlimerlError
from slimerl.plugins import load_function, settle
from slimerl.rewards.failures import Failures, count_apart
from slimerl.rewards.scorer import RewardKey, Scorer
from slimerl.rollout.attempt import Attempt, Recipe, stamp
from slimerl.rollout.collector import Collector, Rollout
from slimerl.rollout.dispatcher import Dispatcher, Scope
from slimerl.rollout.episode import SETTING, Setting, sampling_params
from slimerl.rollout.teacher import Teacher

# With one of these, a dict reward may have any keys.
REWARD_READERS = {
    "custom_reward_post_process_path",
    "custom_convert_samples_to_train_data_path",
    "rollout_function_path",
    "eval_function_path",
}
MANAGER: ContextVar["RolloutManager"] = ContextVar("manager")  # for slime's functions, which take only `args`


def running_manager() -> "RolloutManager | None":
    """None in a reward worker or a trainer rank."""
    return MANAGER.get(None) or RolloutManager.latest


class RolloutManager:
    latest: ClassVar["RolloutManager | None"] = None  # a plug-in's own threads lack the context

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
        self.loop, self.scorer = asyncio.get_running_loop(), Scorer(config.reward, args, self._end_marks())
        self._failures = Failures("a generate function", "a response", config.reward.max_failed_share)
        self._plugins_read_rewards = bool(config.changed() & REWARD_READERS)
        self.teacher: Teacher | None = None
        if plan.generation and plan.generation.remote_teacher:
            self.teacher = Teacher(str(config.reward.rm_url), config.engine)
        self._one_at_a_time = asyncio.Lock()  # slime never runs two calls of a rollout function at once
        self.recipe = Recipe(
            args,
            Setting(dispatcher, plan.max_context, config.algorithm.use_rollout_routing_replay),
            sampling_params(config.sampling),
            config.plugins.custom_generate_function_path,
            self._score,
            config.reward.group_rm,
            self._failures,
        )
        RolloutManager.latest = self

    def _end_marks(self) -> list[str]:
        if not self.dispatcher:
            return []
        ends = self.dispatcher.end_tokens.union(self.config.sampling.rollout_stop_token_ids)
        marks = (self.dispatcher.tokenizer.decode([token]).strip() for token in ends)
        return sorted((mark for mark in marks if len(mark) > 1), key=len, reverse=True)  # but not a mere "}"

    def _take_failures(self) -> dict[str, float]:
        _, failed = self._failures.take_counts()
        return {"rollout/generate_failures": float(failed)} | self.scorer.take_metrics()

    async def generate(self, rollout_id: int) -> Rollout:
        if self.plan.source == "replay":
            return await self._replay(rollout_id)
        if self.plan.source == "supervised":
            return Rollout(self.ledger.draw(rollout_id, self.config.batch.rollout_batch_size or 0))
        count_apart()
        path = self.config.plugins.rollout_function_path
        work = self._custom(path, rollout_id) if path else self.collect(rollout_id, self.ledger)
        rollout = await self._in_time(f"rollout {rollout_id}", work)
        rollout.metrics |= self._take_failures()
        return rollout

    async def collect(self, rollout_id: int, ledger: Ledger) -> Rollout:
        staleness = self.plan.generation.staleness if self.plan.generation else 0
        # Unless it is given a bound, the synchronous loop keeps partial rollouts however old they are.
        bounded = staleness or self.config.weights.max_weight_staleness is not None
        oldest = rollout_id - staleness if bounded else None
        return await Collector(self.config, self.recipe, ledger, rollout_id, oldest).collect()

    async def _replay(self, rollout_id: int) -> Rollout:
        path = str(self.config.debug.load_debug_rollout_data).replace("{rollout_id}", str(rollout_id))
        samples, groups = await in_thread(load_dump, path), defaultdict(list)
        for sample in samples:
            groups[sample.group_index].append(sample)
        return Rollout(list(groups.values()), order=samples)

    @property
    def evaluates(self) -> bool:
        plugins = self.config.plugins
        custom = plugins.eval_function_path or (
            plugins.rollout_function_path and self.config.evaluation.eval_interval
        )
        return bool(self.plan.generation and (self.eval_sets or custom))

    async def evaluate(self, rollout_id: int) -> tuple[dict[str, list[Group]], dict[str, float]]:
        """Each set's groups, and further metrics."""
        count_apart()
        if path := self.config.plugins.eval_function_path or self.config.plugins.rollout_function_path:
            output = await self._in_time("the evaluation", self._call(path, rollout_id, evaluation=True))
            results, metrics = evaluation_groups(output, self.config.evaluation.n_samples_per_eval_prompt)
        else:
            results, metrics = await self._in_time("the evaluation", self.evaluate_sets()), {}
        failures = self._take_failures()
        return results, metrics | {name.replace("rollout/", "eval/"): n for name, n in failures.items() if n}

    async def evaluate_sets(self) -> dict[str, list[Group]]:
        results = await together(self._evaluate(*each) for each in self.eval_sets)
        return {spec.name: groups for (spec, _), groups in zip(self.eval_sets, results, strict=True)}

    async def _evaluate(self, spec: EvalSet, prompts: PromptSet) -> list[Group]:
        recipe = replace(
            self.recipe,
            setting=Setting(self.dispatcher, spec.max_context_len or self.plan.max_context),
            sampling=self.recipe.sampling | spec.sampling,
            generate_path=spec.custom_generate_function_path or self.recipe.generate_path,
            score=partial(self._reward, key=spec.reward_key),
            evaluation=True,
        )
        attempts, scope = [], Scope()
        for row in range(len(prompts)):
            if prompt := prompts.sample(row):
                prompt.group_index, prompt.custom_rm_path = row, spec.custom_rm_path
                if spec.rm_type:
                    prompt.metadata["rm_type"] = spec.rm_type
                prompt.metadata |= spec.metadata_overrides
                indices = range(row * spec.n_samples, (row + 1) * spec.n_samples)
                attempts.append(Attempt([replace(prompt.copy(), index=i) for i in indices], recipe, scope))
        return [attempt.samples for attempt in await together(attempt.run() for attempt in attempts)]

    async def _score(self, samples: list[Sample]) -> None:
        if self.config.algorithm.pure_distillation:
            for sample in samples:
                sample.reward = 0.0
            work = []
        else:
            work = [self._reward(samples, self.config.reward.reward_key)]
        if self.teacher:
            await together([*work, *map(self.teacher.score, samples)])
        elif work:
            await work[0]

    async def _reward(self, samples: list[Sample], key: str | None) -> None:
        """Of one group under --group-rm, or else of one trajectory's pieces."""
        options, samples = self.config.reward, [s for s in samples if s.status is not Status.FAILED]
        if self.config.algorithm.use_opd and not (options.rm_type or options.custom_rm_path):
            for sample in samples:  # distillation needs no reward
                if sample.reward is None and not sample.custom_rm_path and "rm_type" not in sample.metadata:
                    sample.reward = 0.0
        wanted = None if self._plugins_read_rewards else RewardKey(key)
        fanned_out = len(samples) > 1 and not options.group_rm
        if fanned_out and _takes_lists(samples[0].custom_rm_path or options.custom_rm_path):
            await self.scorer.score([sample for sample in samples if sample.reward is None], True, wanted)
        else:
            await self.scorer.score(samples, key=wanted)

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
        function, source = load_function(path), RolloutSource(self.ledger, rollout_id)
        async with self._one_at_a_time:
            result = await in_thread(function, self.args, rollout_id, source, evaluation=evaluation)
            return await settle(result)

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
        if RolloutManager.latest is self:
            RolloutManager.latest = None
        await self.scorer.close()
        if self.teacher:
            await self.teacher.client.close()


def _takes_lists(path: str | None) -> bool:
    """slime hands a reward all pieces of a trajectory at once. One that asks for a `sample` gets each."""
    return bool(path and list(inspect.signature(load_function(path)).parameters)[1:2] != ["sample"])
