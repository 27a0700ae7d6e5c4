"""Generates and scores one group."""

import inspect
from argparse import Namespace
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from slimerl.concurrency import together
from slimerl.data.sample import Group, Sample, Status
from slimerl.errors import SlimerlError
from slimerl.plugins import hook, settle
from slimerl.rollout.dispatcher import Scope
from slimerl.rollout.episode import SETTING, Episode, Setting

WORTH_PREFILLING = 16  # prompt tokens; a shorter one is not worth a round trip


@dataclass(frozen=True)
class Recipe:
    """How groups are made, in training or for one evaluation set."""

    args: Namespace
    setting: Setting
    sampling: dict[str, Any]
    generate_path: str | None
    score: Callable[[list[Sample]], Awaitable[None]]
    score_by_group: bool
    evaluation: bool = False


class Attempt:
    def __init__(self, group: Group, recipe: Recipe, scope: Scope) -> None:
        self.drawn, self.recipe, self.scope = group, recipe, scope
        self._slots: list[Group] = [
            [sample] for sample in group
        ]  # what each has become; maybe several pieces

    @property
    def samples(self) -> Group:
        return [sample for pieces in self._slots for sample in pieces]

    def progress(self) -> Group:
        """What can be continued later. A trajectory that was cut off among its pieces starts again."""
        resumable = (
            pieces if len(pieces) == 1 or all(piece.finished for piece in pieces) else [drawn]
            for drawn, pieces in zip(self.drawn, self._slots, strict=True)
        )
        return [sample for pieces in resumable for sample in pieces]

    async def run(self) -> "Attempt":
        recipe, first = self.recipe, self.drawn[0]
        prompt = first.tokens[: len(first.tokens) - first.response_length]
        SETTING.set(replace(recipe.setting, prompt=(first.prompt, prompt)))
        async with recipe.setting.dispatcher.group(self.scope, len(self.drawn)):
            if (
                sum(not sample.finished for sample in self.drawn) > 1
                and len(prompt) >= WORTH_PREFILLING
                and not recipe.generate_path
            ):
                # Copies of a prompt that arrive together would each be prefilled.
                await recipe.setting.dispatcher.generate(
                    {"input_ids": prompt, "sampling_params": {"max_new_tokens": 0}}
                )
            await together(map(self._make, range(len(self.drawn))))
        if recipe.score_by_group and not self.scope.aborted:
            await recipe.score(self.samples)
        return self

    async def _make(self, slot: int) -> None:
        if not self.drawn[slot].finished:
            # On a copy, so that a function cancelled half-way leaves the drawn sample whole.
            self._slots[slot] = await self._generate(self.drawn[slot].copy())
        if not self.recipe.score_by_group and not self.scope.aborted:
            await self.recipe.score(
                [piece for piece in self._slots[slot] if piece.status is not Status.ABORTED]
            )

    async def _generate(self, sample: Sample) -> Group:
        recipe, version = self.recipe, self.recipe.setting.dispatcher.fleet.version
        path, group, trajectory = (
            sample.generate_function_path or recipe.generate_path,
            sample.group_index,
            sample.index,
        )
        if not (function := hook(path)):
            continued = sample.response_length
            episode = Episode(sample, recipe.sampling)
            await episode.generate()
            if continued:
                skip = recipe.sampling["skip_special_tokens"]
                sample.response = episode.tokenizer.decode(
                    sample.tokens[-sample.response_length :], skip_special_tokens=skip
                )
            return [sample]
        if not sample.response_length:
            sample.tokens = []  # as slime hands it over
        told = (
            {"evaluation": recipe.evaluation}
            if "evaluation" in inspect.signature(function).parameters
            else {}
        )
        result = await settle(function(recipe.args, sample, dict(recipe.sampling), **told))
        pieces = result if isinstance(result, list) else [result]
        if not pieces or not all(isinstance(piece, Sample) for piece in pieces):
            raise SlimerlError(f"{path} must return a Sample or a list of them, but returned {result!r:.80}")
        for piece in pieces:
            piece.group_index = group
            if len(pieces) > 1 and piece.rollout_id is None:
                piece.rollout_id = trajectory
            if piece.status is Status.PENDING:
                piece.status = Status.ABORTED if self.scope.aborted else Status.COMPLETED
            stamp(piece, version)
        return pieces


def stamp(sample: Sample, version: int) -> None:
    """Tokens whose version a plug-in did not record count as the oldest that they can be."""
    known = sample.token_versions[: sample.response_length]
    sample.token_versions = known + [max([version, *known[-1:]])] * (sample.response_length - len(known))
