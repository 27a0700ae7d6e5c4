"""Fills one rollout's batch: starts groups, filters them as they finish, and stops the stragglers."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from slimerl.concurrency import cancel
from slimerl.config.options import Config
from slimerl.data.ledger import Ledger, RolloutSource
from slimerl.data.sample import Group, Sample
from slimerl.errors import SlimerlError
from slimerl.plugins import hook, settle
from slimerl.rollout import partial
from slimerl.rollout.attempt import Attempt, Recipe
from slimerl.rollout.dispatcher import Scope

FILTERED_BATCHES = 50
MAX_REASONS = 20  # that get a metric of their own
RETURN_SECONDS = 1.0  # for an aborted generate function to return its tokens


@dataclass
class Rollout:
    groups: list[Group]
    metrics: dict[str, float] = field(default_factory=dict)
    order: list[Sample] | None = None  # of a dump, whose groups may be interleaved

    @property
    def samples(self) -> list[Sample]:
        return self.order or [sample for group in self.groups for sample in group]


class Collector:
    """Every group drawn is returned, filtered or given back. No token is older than `oldest_version`."""

    def __init__(
        self, config: Config, recipe: Recipe, ledger: Ledger, rollout_id: int, oldest_version: int | None
    ) -> None:
        self._options, self._plugins = config.sampling, config.plugins
        self._size = config.batch.rollout_batch_size or 0
        self._recipe, self._ledger, self._rollout_id = recipe, ledger, rollout_id
        self._oldest_version = oldest_version
        self._scope = Scope()
        self._running: dict[asyncio.Task[Attempt], Attempt] = {}
        self._finished = asyncio.Queue[asyncio.Task[Attempt]]()
        self._kept: list[Group] = []
        self._scored: list[Group] = []
        self._dropped: Counter[str] = Counter()
        self._restarted = 0

    async def collect(self) -> Rollout:
        try:
            while len(self._kept) < self._size:
                while self._missing > 0:
                    self._start(self._options.over_sampling_batch_size or self._missing)
                task = await self._finished.get()
                del self._running[task]
                await self._judge(task.result().samples)
            await self._stop_stragglers()
        finally:
            await cancel(self._running)
        self._give_back()
        await self._run_hooks()
        return Rollout(self._kept, self._metrics())

    @property
    def _missing(self) -> int:
        return self._size - len(self._kept) - len(self._running)

    def _start(self, count: int) -> None:
        for group in self._ledger.draw(self._rollout_id, count):
            if self._oldest_version is not None and partial.is_older(group, self._oldest_version):
                group = partial.restarted(group)
                self._restarted += 1
            elif self._options.mask_offpolicy_in_partial_rollout:
                partial.mask_earlier_tokens(group)
            attempt = Attempt(group, self._recipe, self._scope)
            task = asyncio.create_task(attempt.run())
            task.add_done_callback(self._finished.put_nowait)
            self._running[task] = attempt

    async def _judge(self, group: Group) -> None:
        for sample in group:
            sample.origin = None
        if self._plugins.rollout_all_samples_process_path:
            self._scored.append(group)
        if (reason := await self._reason_to_drop(group)) is None:
            self._kept.append(group)
            return
        self._ledger.strike(self._rollout_id, [group])
        self._dropped[reason] += 1
        if self._dropped.total() >= (self._options.max_filtered_groups or FILTERED_BATCHES * self._size):
            reasons = ", ".join(f"{name}: {count}" for name, count in self._dropped.most_common(MAX_REASONS))
            raise SlimerlError(
                f"the dynamic filter dropped {self._dropped.total()} groups and kept {len(self._kept)} of "
                f"the {self._size} needed ({reasons}); --max-filtered-groups sets this limit"
            )

    async def _reason_to_drop(self, group: Group) -> str | None:
        if not (keep := hook(self._plugins.dynamic_sampling_filter_path)):
            return None
        verdict: Any = await settle(keep(self._recipe.args, group))
        if getattr(verdict, "keep", verdict):
            return None
        if self._missing > 0 and getattr(verdict, "keep_when_insufficient", False):
            return None
        return str(getattr(verdict, "reason", None) or "rejected")

    async def _stop_stragglers(self) -> None:
        """Their rewards are never waited for."""
        if self._running:
            await self._recipe.setting.dispatcher.abort(self._scope)
        if self._options.partial_rollout:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETURN_SECONDS):
                    for attempt in self._running.values():
                        await attempt.generated.wait()
        for task in self._running:
            if task.done():
                task.result()  # a failure counts, though its group is not needed

    def _give_back(self) -> None:
        keep_tokens = self._options.partial_rollout
        if groups := [each.progress() if keep_tokens else each.drawn for each in self._running.values()]:
            self._ledger.give_back(self._rollout_id, groups)

    async def _run_hooks(self) -> None:
        for groups in (self._kept, self._scored):
            groups.sort(key=lambda group: group[0].group_index or 0)
        args = self._recipe.args
        if mark := hook(self._plugins.rollout_sample_filter_path):
            await settle(mark(args, self._kept))
        if process := hook(self._plugins.rollout_all_samples_process_path):
            source = RolloutSource(self._ledger, self._rollout_id)
            await settle(process(args, self._scored, source.get_samples))

    def _metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {
            "rollout/groups_filtered": self._dropped.total(),
            "rollout/groups_given_back": len(self._running),
        }
        if self._options.partial_rollout:
            metrics["rollout/groups_restarted"] = self._restarted
        for reason, count in self._dropped.most_common(MAX_REASONS):
            metrics[f"rollout/dynamic_filter/drop_{reason}"] = count
        return metrics
