"""Fills one rollout's batch: starts groups, filters them as they finish, and stops the stragglers."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from slimerl.concurrency import cancel
from slimerl.config.options import Config
from slimerl.data.ledger import Ledger, RolloutSource
from slimerl.data.sample import Group, Sample
from slimerl.errors import SlimerlError
from slimerl.plugins import hook, settle
from slimerl.rollout.attempt import Attempt, Recipe
from slimerl.rollout.dispatcher import Scope

FILTERED_BATCHES = 50
MAX_REASONS = 20  # that get a metric of their own


@dataclass
class Rollout:
    groups: list[Group]
    metrics: dict[str, float] = field(default_factory=dict)
    order: list[Sample] | None = None  # of a dump, whose groups may be interleaved

    @property
    def samples(self) -> list[Sample]:
        return self.order or [sample for group in self.groups for sample in group]


async def collect(
    config: Config, recipe: Recipe, ledger: Ledger, rollout_id: int, oldest_version: int | None
) -> Rollout:
    """Every group drawn is returned, filtered or given back. Older tokens than `oldest_version` are not kept."""
    size, sampling, plugins = config.batch.rollout_batch_size or 0, config.sampling, config.plugins
    scope, finished = Scope(), asyncio.Queue[asyncio.Task[Attempt]]()
    running: dict[asyncio.Task[Attempt], Attempt] = {}
    kept: list[Group] = []
    scored: list[Group] = []
    dropped: Counter[str] = Counter()
    try:
        while len(kept) < size:
            while (missing := size - len(kept) - len(running)) > 0:
                for group in ledger.draw(rollout_id, sampling.over_sampling_batch_size or missing):
                    attempt = Attempt(_prepare(group, config, oldest_version), recipe, scope)
                    running[task := asyncio.create_task(attempt.run())] = attempt
                    task.add_done_callback(finished.put_nowait)
            task = await finished.get()
            del running[task]
            scored.append(group := task.result().samples)
            reason = await _reason_to_drop(config, recipe, group, scarce=len(kept) + len(running) < size)
            if reason is None:
                kept.append(group)
                continue
            ledger.strike(rollout_id, [group])
            dropped[reason] += 1
            if dropped.total() >= (sampling.max_filtered_groups or FILTERED_BATCHES * size):
                reasons = ", ".join(
                    f"{reason}: {count}" for reason, count in dropped.most_common(MAX_REASONS)
                )
                raise SlimerlError(
                    f"the dynamic filter dropped {dropped.total()} groups and kept {len(kept)} of the {size} "
                    f"needed ({reasons}); --max-filtered-groups sets this limit"
                )
        if running:
            await recipe.setting.dispatcher.abort(scope)
    finally:
        await cancel(running)
    if running:
        ledger.give_back(
            rollout_id, [a.progress() if sampling.partial_rollout else a.drawn for a in running.values()]
        )

    kept.sort(key=lambda group: group[0].group_index or 0)
    if mark := hook(plugins.rollout_sample_filter_path):
        await settle(mark(recipe.args, kept))
    if process := hook(plugins.rollout_all_samples_process_path):
        scored.sort(key=lambda group: group[0].group_index or 0)
        await settle(process(recipe.args, scored, RolloutSource(ledger, rollout_id).get_samples))
    metrics: dict[str, float] = {
        f"rollout/dynamic_filter/drop_{reason}": n for reason, n in dropped.most_common(MAX_REASONS)
    }
    return Rollout(
        kept,
        metrics | {"rollout/groups_filtered": dropped.total(), "rollout/groups_given_back": len(running)},
    )


def _prepare(group: Group, config: Config, oldest_version: int | None) -> Group:
    """For a group that has tokens from an earlier rollout."""
    if oldest_version is not None and any(
        min(s.token_versions, default=oldest_version) < oldest_version for s in group
    ):
        return [
            _restarted(sample) for sample in {sample.index: sample for sample in reversed(group)}.values()
        ][::-1]
    for sample in group if config.sampling.mask_offpolicy_in_partial_rollout else ():
        if sample.response_length:
            sample.loss_mask = [0] * sample.response_length
    return group


def _restarted(sample: Sample) -> Sample:
    kept = ("group_index", "index", "prompt", "label", "metadata", "generate_function_path", "custom_rm_path")
    prompt = sample.tokens[: len(sample.tokens) - sample.response_length]
    return Sample(tokens=prompt, **{name: getattr(sample, name) for name in kept})


async def _reason_to_drop(config: Config, recipe: Recipe, group: Group, scarce: bool) -> str | None:
    if not (keep := hook(config.plugins.dynamic_sampling_filter_path)):
        return None
    verdict: Any = await settle(keep(recipe.args, group))
    if getattr(verdict, "keep", verdict) or (scarce and getattr(verdict, "keep_when_insufficient", False)):
        return None
    return str(getattr(verdict, "reason", None) or "rejected")
