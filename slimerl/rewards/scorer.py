"""Chooses each sample's reward, and runs it on the event loop, in a worker or on a server."""

import asyncio
import inspect
import math
import numbers
import pickle
import random
from argparse import Namespace
from collections import defaultdict
from typing import Any
from urllib.parse import urlsplit

from slimerl.config.options import RewardOptions
from slimerl.data.sample import Sample
from slimerl.errors import UsageError
from slimerl.plugins import load_function
from slimerl.rewards.builtin import GRADERS, Reward, check_rm_type, grade
from slimerl.rewards.failures import Failures
from slimerl.rewards.maths import SYMBOLIC, last_boxed
from slimerl.rewards.pool import Pool
from slimerl.rewards.remote import RewardServer
from slimerl.rewards.worker import Late


class Scorer:
    """For one event loop. A reward that is late or fails is None, never 0."""

    def __init__(self, options: RewardOptions, args: Namespace) -> None:
        self._options, self._args = options, args
        self._pool = Pool(options.reward_workers)
        self._server: RewardServer | None = None
        self._failures = Failures()
        if options.rm_type and not options.custom_rm_path:
            self._check(options.rm_type)

    async def score(self, samples: list[Sample], as_list: bool = False) -> None:
        """Under --group-rm, `samples` is one group. Then, or `as_list`, a plug-in gets them all at once."""
        groups: dict[str, list[Sample]] = defaultdict(list)
        alone = []
        for sample in samples:
            if (self._options.group_rm or as_list) and (path := self._custom_path(sample)):
                groups[path].append(sample)
            elif sample.reward is None:
                alone.append(sample)
        calls = [*map(self._store, alone), *map(self._store_group, groups, groups.values())]
        tasks = [asyncio.create_task(call) for call in calls]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def reward(self, sample: Sample, *, builtin_only: bool = False) -> Reward | None:
        path = None if builtin_only else self._custom_path(sample)
        if path and self._options.group_rm:
            return (await self._group_rewards(path, [sample]))[0]
        name = path or (sample.metadata or {}).get("rm_type") or self._options.rm_type
        if not name:
            raise UsageError(
                "no reward is set: give --rm-type or --custom-rm-path, or rm_type in the metadata"
            )
        with self._failures.watch(str(name), 1):
            return self._value(await (self._custom(path, sample) if path else self._builtin(name, sample)))
        return None

    def take_metrics(self) -> dict[str, float]:
        """Counts since the last call. Raises if every reward since then raised."""
        return self._failures.take_metrics()

    async def close(self) -> None:
        await self._pool.close()
        if self._server:
            await self._server.close()

    def _custom_path(self, sample: Sample) -> str | None:
        return sample.custom_rm_path or self._options.custom_rm_path

    async def _store(self, sample: Sample) -> None:
        sample.reward = await self.reward(sample)

    async def _store_group(self, path: str, group: list[Sample]) -> None:
        for sample, reward in zip(group, await self._group_rewards(path, group), strict=True):
            sample.reward = reward

    async def _group_rewards(self, path: str, group: list[Sample]) -> list[Reward | None]:
        with self._failures.watch(path, len(group)):
            rewards = await self._custom(path, list(group))
            if isinstance(rewards, dict) or not hasattr(rewards, "__len__") or len(rewards) != len(group):
                raise TypeError(f"--group-rm needs a list of {len(group)} rewards, but got {rewards!r:.80}")
            return [self._value(each) for each in rewards]
        return [None] * len(group)

    async def _custom(self, path: str, subject: Sample | list[Sample]) -> Any:
        function, seconds = load_function(path), self._options.reward_timeout
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            try:
                async with asyncio.timeout(seconds) as deadline:
                    return await function(self._args, subject)
            except TimeoutError:
                if deadline.expired():
                    raise Late from None
                raise
        samples = subject if isinstance(subject, list) else [subject]
        result, twins = await self._pool.call(path, (_portable(self._args), subject), seconds)
        for sample, twin in zip(samples, twins, strict=True):
            vars(sample).update(vars(twin) | {"reward": sample.reward})
        return result

    async def _builtin(self, name: str, sample: Sample) -> Any:
        self._check(name)
        kind, seconds = name.removeprefix("boxed_"), self._options.reward_timeout
        if kind == "random":
            return random.Random(f"{self._args.rollout_seed} {sample.index}").randint(0, 1)
        if kind == "remote_rm":
            response = sample.response if kind == name else last_boxed(sample.response) or ""
            self._server = self._server or RewardServer(str(self._options.rm_url))
            return await self._server.ask(
                {"prompt": sample.prompt, "response": response, "label": sample.label}, seconds
            )
        if sample.label is None and not (sample.metadata or {}).get("correct_letter"):
            raise UsageError(f"--rm-type {name} needs a label: name its column with --label-key")
        if not GRADERS[kind].symbolic:
            return grade(name, sample.response, sample.label, sample.metadata or {})
        arguments: tuple[Any, ...] = (name, sample.response, sample.label, {})
        return (await self._pool.call(f"{grade.__module__}:grade", arguments, seconds, [SYMBOLIC]))[0]

    def _check(self, name: str) -> None:
        check_rm_type(name)
        if name.endswith("remote_rm") and urlsplit(self._options.rm_url or "").scheme not in (
            "http",
            "https",
        ):
            raise UsageError(f"--rm-type {name} needs an --rm-url that starts with http:// or https://")

    def _value(self, reward: Any) -> Reward | None:
        if isinstance(reward, dict):
            return reward
        if not isinstance(reward, numbers.Number | None) and getattr(reward, "ndim", None) != 0:
            raise TypeError(f"a reward is a number or a dict, but this is {reward!r:.80}")
        if reward is None or not math.isfinite(value := float(reward)):
            self._failures.count_empty()
            return None
        return value


def _portable(args: Namespace) -> Namespace:
    """Plug-ins keep clients and locks on `args`. A worker gets the rest."""
    return args if _pickles(args) else Namespace(**{k: v for k, v in vars(args).items() if _pickles(v)})


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
