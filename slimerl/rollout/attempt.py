"""Generates and scores one group."""

import asyncio
import copy
import inspect
from argparse import Namespace
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from slimerl.concurrency import in_thread, together
from slimerl.data.sample import Group, Sample, Status
from slimerl.plugins import load_function, settle
from slimerl.rewards.failures import Failures
from slimerl.rewards.worker import Failed
from slimerl.rollout.dispatcher import Scope, Ticket
from slimerl.rollout.episode import SETTING, Episode, Setting
from slimerl.rollout.partial import as_drawn, resumable, trajectories


@dataclass(frozen=True)
class Recipe:
    """How groups are made, in training or for one evaluation set."""

    args: Namespace
    setting: Setting
    sampling: dict[str, Any]
    generate_path: str | None
    score: Callable[[list[Sample]], Awaitable[None]]  # of a group, or of a trajectory's pieces
    score_by_group: bool
    failures: Failures  # of generate functions
    evaluation: bool = False


class Attempt:
    def __init__(self, group: Group, recipe: Recipe, scope: Scope) -> None:
        self.drawn, self.recipe, self.scope = group, recipe, scope
        self.generated = asyncio.Event()  # only rewards are left to wait for
        self._starts = trajectories(group)
        self._results = list(self._starts)

    @property
    def samples(self) -> Group:
        return [sample for pieces in self._results for sample in pieces]

    def progress(self) -> Group:
        """What can be continued later."""
        return resumable(self._starts, self._results)

    async def run(self) -> "Attempt":
        unfinished = sum(not pieces[0].finished for pieces in self._starts)
        if not unfinished:
            self.generated.set()
        async with self.recipe.setting.dispatcher.group(self.scope, unfinished) as ticket:
            await together(self._make(slot, ticket) for slot in range(len(self._starts)))
        if self.recipe.score_by_group and not self.scope.aborted:
            await self.recipe.score(self.samples)
        return self

    async def _make(self, slot: int, ticket: Ticket) -> None:
        recipe, start = self.recipe, self._starts[slot][0]
        if not start.finished:
            if not self.scope.aborted:
                self._results[slot] = await self._generate(start, slot)
            recipe.setting.dispatcher.leave(ticket)
            if not ticket.size:
                self.generated.set()
        if not recipe.score_by_group and not self.scope.aborted:
            await recipe.score([piece for piece in self._results[slot] if piece.finished])

    async def _generate(self, start: Sample, slot: int) -> Group:
        # On a copy, so that a function cancelled half-way leaves the drawn sample whole.
        pieces = await generate_trajectory(start.copy(), self.recipe, self.scope, slot)
        custom = start.generate_function_path or self.recipe.generate_path
        if custom and self.scope.aborted and any(piece.finished for piece in pieces):
            return [start]  # the plug-in may have taken a reply that was cut off for a whole one
        return pieces


async def generate_trajectory(sample: Sample, recipe: Recipe, scope: Scope, slot: int | None = None) -> Group:
    """Its pieces. Most trajectories have one. `slot` is its place in its group."""
    sample.origin, dispatcher = None, recipe.setting.dispatcher
    if dispatcher.seeded and recipe.sampling.get("sampling_seed") is None and slot is not None:
        seed = dispatcher.config.data.rollout_seed + slot
        recipe = replace(recipe, sampling=recipe.sampling | {"sampling_seed": seed})
    if not (path := sample.generate_function_path or recipe.generate_path):
        SETTING.set(recipe.setting)
        await Episode(sample, recipe.sampling).generate()
        return [sample]

    SETTING.set(replace(recipe.setting, prompt=(copy.deepcopy(sample.prompt), sample.prompt_tokens)))
    version, group = dispatcher.fleet.version, sample.group_index
    trajectory = (slot or 0) if sample.index is None else sample.index
    # What is left of it if the function raises, which may be half-way through changing it.
    pieces = [replace(as_drawn(sample), status=Status.FAILED)]
    if not sample.response_length:
        sample.tokens = []  # as slime hands it over
    with recipe.failures.watch(path, 1):
        pieces = await _call(path, sample, recipe)
        if any(piece.status is Status.FAILED for piece in pieces):
            raise Failed("it returned a sample whose status is FAILED")
    for piece in pieces:
        piece.group_index = group
        if len(pieces) > 1 and piece.rollout_id is None:
            piece.rollout_id = trajectory
        if piece.status is Status.PENDING:
            piece.status = Status.ABORTED if scope.aborted else Status.COMPLETED
        stamp(piece, version)
    return pieces


async def _call(path: str, sample: Sample, recipe: Recipe) -> Group:
    function, arguments = load_function(path), (recipe.args, sample, copy.deepcopy(recipe.sampling))
    told = {"evaluation": recipe.evaluation} if "evaluation" in inspect.signature(function).parameters else {}
    if inspect.iscoroutinefunction(function):
        result = await function(*arguments, **told)
    else:  # it may block, even on a request that this event loop has to answer
        result = await settle(await in_thread(function, *arguments, **told))
    pieces = result if isinstance(result, list) else [result]
    if not pieces or not all(isinstance(piece, Sample) for piece in pieces):
        raise Failed(f"it must return a Sample or a list of them, but returned {result!r:.80}")
    for piece in pieces:
        piece.status = Status(piece.status)
    return pieces


def stamp(sample: Sample, version: int) -> None:
    """Tokens whose version a plug-in did not record count as the oldest that they can be."""
    known = sample.token_versions[: sample.response_length]
    oldest = max(version, known[-1]) if known else version
    sample.token_versions = known + [oldest] * (sample.response_length - len(known))
