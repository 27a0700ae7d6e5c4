"""Chooses each sample's reward, and runs it on the event loop, in a worker or on a server."""

import asyncio
import copy
import inspect
import math
import numbers
import pickle
import random
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from slimerl.config.options import RewardOptions
from slimerl.rewards.builtin import GRADERS, Reward, check_rm_type, grade
from slimerl.rewards.failures import Failures
from slimerl.rewards.judge import Judge
from slimerl.rewards.maths import SYMBOLIC, last_boxed
from slimerl.rewards.pool import Pool
from slimerl.rewards.remote import RemoteError, RewardServer
from slimerl.rewards.worker import RewardTimeout
from slimerl.types.errors import UsageError
from slimerl.types.sample import Sample

type Rewards = list[Reward | None]


@dataclass(frozen=True)
class RewardKey:
    """Which value of a dict reward counts. A dict that lacks it is a failure."""

    name: str | None


class Scorer:
    """For one event loop. A reward that is late or fails is None, never 0.

    `end_marks` are the tokens at which the model ends its turn, as text.
    """

    def __init__(
        self,
        options: RewardOptions,
        args: Namespace,
        load: Callable[[str], Any],
        end_marks: Sequence[str] = (),
    ) -> None:
        self._options, self._args, self._load, self._end_marks = options, args, load, end_marks
        self._pool, self._server = Pool(options.reward_workers), RewardServer(str(options.rm_url), "--rm-url")
        self._judge = Judge(options) if options.judge_url else None
        self._failures = Failures("a reward", "a reward", options.max_failed_share)
        if options.rm_type and not options.custom_rm_path:
            check_builtin(options.rm_type, options)

    def apart(self) -> Self:
        """A view that counts its own failures."""
        view = copy.copy(self)
        view._failures = self._failures.apart()
        return view

    async def score(self, samples: list[Sample], as_list: bool = False, key: RewardKey | None = None) -> None:
        """Under --group-rm, `samples` is one group. Then, or `as_list`, a plug-in gets them all at once."""
        groups: dict[str, list[Sample]] = defaultdict(list)
        calls = []
        for sample in samples:
            if (self._options.group_rm or as_list) and (path := self._custom_path(sample)):
                groups[path].append(sample)
            elif sample.reward is None:
                calls.append(self._store(sample, key))
        calls += [self._store_group(path, group, key) for path, group in groups.items()]
        tasks = [asyncio.create_task(call) for call in calls]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def reward(
        self, sample: Sample, *, builtin_only: bool = False, key: RewardKey | None = None
    ) -> Reward | None:
        path = None if builtin_only else self._custom_path(sample)
        if path and self._options.group_rm:
            return (await self._group_rewards(path, [sample], key))[0]
        name = path or (sample.metadata or {}).get("rm_type") or self._options.rm_type
        if not name:
            raise UsageError("no reward is set: give --rm-type or --custom-rm-path, or rm_type in metadata")
        with self._failures.watch(str(name), 1):
            reward = await (self._custom(path, sample) if path else self._builtin(name, sample))
            try:
                return self._value(reward, key)
            except TypeError as error:
                if not path and name.endswith("remote_rm"):
                    raise RemoteError(f"--rm-url gave no reward: {error}") from None
                raise
        return None

    def take_metrics(self) -> dict[str, float]:
        """Counts since the last call. Raises if too many of those rewards failed."""
        timeouts, failures = self._failures.take_counts()
        return {"rollout/reward_timeouts": float(timeouts), "rollout/reward_failures": float(failures)}

    async def close(self) -> None:
        await self._pool.close()
        await self._server.close()
        if self._judge:
            await self._judge.server.close()

    def _custom_path(self, sample: Sample) -> str | None:
        return sample.custom_rm_path or self._options.custom_rm_path

    async def _store(self, sample: Sample, key: RewardKey | None) -> None:
        sample.reward = await self.reward(sample, key=key)

    async def _store_group(self, path: str, group: list[Sample], key: RewardKey | None) -> None:
        for sample, reward in zip(group, await self._group_rewards(path, group, key), strict=True):
            sample.reward = reward

    async def _group_rewards(self, path: str, group: list[Sample], key: RewardKey | None) -> Rewards:
        with self._failures.watch(path, len(group)):
            rewards = await self._custom(path, list(group))
            if isinstance(rewards, dict) or not hasattr(rewards, "__len__") or len(rewards) != len(group):
                raise TypeError(f"--group-rm needs a list of {len(group)} rewards, but got {rewards!r:.80}")
            return [self._value(each, key) for each in rewards]
        return [None] * len(group)

    async def _custom(self, path: str, subject: Sample | list[Sample]) -> Any:
        function, seconds = self._load(path), self._options.reward_timeout
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            try:
                async with asyncio.timeout(seconds) as deadline:
                    return await function(self._args, subject)
            except TimeoutError:
                if deadline.expired():
                    raise RewardTimeout from None
                raise
        samples = subject if isinstance(subject, list) else [subject]
        arguments = _portable(self._args), subject
        result, twins = await self._pool.call(path, arguments, seconds, load=self._load)
        for sample, twin in zip(samples, twins, strict=True):
            vars(sample).update(vars(twin) | {"reward": sample.reward})
        return result

    async def _builtin(self, name: str, sample: Sample) -> Any:
        check_builtin(name, self._options)
        kind, seconds = name.removeprefix("boxed_"), self._options.reward_timeout
        if kind == "random":
            return random.Random(f"{self._args.rollout_seed} {sample.index}").randint(0, 1)
        response = sample.response.rstrip()
        response = response.removesuffix(next(filter(response.endswith, self._end_marks), ""))
        if kind in ("remote_rm", "judge"):
            shown = sample.response if kind == "remote_rm" else response
            shown = shown if kind == name else last_boxed(response) or ""
            case = {
                "prompt": sample.prompt,
                "response": shown,
                "label": sample.label,
                "metadata": sample.metadata,
            }
            ask = self._judge.grade if self._judge and kind == "judge" else self._server.ask
            return await ask(case, seconds)
        if sample.label is None and not (sample.metadata or {}).get("correct_letter"):
            raise UsageError(f"--rm-type {name} needs a label: name its column with --label-key")
        if not GRADERS[kind].symbolic:
            return grade(name, response, sample.label, sample.metadata or {})
        arguments: tuple[Any, ...] = (name, response, sample.label, {})
        return (await self._pool.call(f"{grade.__module__}:grade", arguments, seconds, [SYMBOLIC]))[0]

    def _value(self, reward: Any, key: RewardKey | None) -> Reward | None:
        if isinstance(reward, dict):
            if key and (name := key.name or "score") not in reward:
                raise TypeError(f"the reward {reward!r:.200} has no key {name!r}, which --reward-key names")
            if key:
                self._number(reward[name])
            return reward
        return self._number(reward)

    def _number(self, reward: Any) -> float | None:
        if not isinstance(reward, numbers.Number | None) and getattr(reward, "ndim", None) != 0:
            raise TypeError(f"a reward is a number or a dict of them, but this is {reward!r:.80}")
        if reward is None or not math.isfinite(value := float(reward)):
            self._failures.count_empty()
            return None
        return value


def check_builtin(name: str, options: RewardOptions) -> None:
    check_rm_type(name)
    for kind, option, url in (
        ("remote_rm", "an --rm-url", options.rm_url),
        ("judge", "a --judge-url", options.judge_url),
    ):
        if name.endswith(kind) and not (url or "").lower().startswith(("http://", "https://")):
            raise UsageError(f"--rm-type {name} needs {option} that starts with http:// or https://")


def _portable(args: Namespace) -> Namespace:
    """Plug-ins keep clients and locks on `args`. A worker gets the rest."""
    return args if _pickles(args) else Namespace(**{k: v for k, v in vars(args).items() if _pickles(v)})


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
