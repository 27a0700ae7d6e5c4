"""The built-in rollout and its steps, for plug-ins that wrap them."""

import asyncio
from dataclasses import replace
from typing import Any

from slimerl.compat.rollout_function import RolloutFnEvalOutput, RolloutFnTrainOutput, evaluation_data
from slimerl.data.ledger import Ledger, RolloutSource
from slimerl.data.sample import Group, Sample
from slimerl.data.tokenizer import load_tokenizer
from slimerl.errors import SlimerlError
from slimerl.rollout import episode
from slimerl.rollout.attempt import generate_trajectory
from slimerl.rollout.dispatcher import TICKET, Ticket
from slimerl.rollout.manager import RolloutManager, running_manager
from slimerl.rollout.threads import on_loop

from ..utils.async_utils import run
from ..utils.misc import SingletonMeta


class _OneForEachRun(SingletonMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls in cls._instances and cls._instances[cls]._run is not running_manager():
            del cls._instances[cls]
        state = super().__call__(*args, **kwargs)
        state._run = running_manager()
        return state


class GenerateState(metaclass=_OneForEachRun):
    def __init__(self, args: Any) -> None:
        self.args, self.tokenizer, self.processor = args, load_tokenizer(args.hf_checkpoint), None
        self.sampling_params = episode.sampling_params(args)
        engines = max((args.rollout_num_gpus or 1) // args.rollout_num_gpus_per_engine, 1)
        self.semaphore = asyncio.Semaphore(args.sglang_server_concurrency * engines)
        self._aborted = False

    @property
    def aborted(self) -> bool:
        """Whether the caller's own rollout is over. Several may be running."""
        ticket = TICKET.get(None)
        return self._aborted or bool(ticket and ticket.scope.aborted)

    @aborted.setter
    def aborted(self, value: bool) -> None:
        self._aborted = value

    def reset(self) -> None:
        self._aborted = False


async def generate(args: Any, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    """One model turn."""
    manager = _manager()

    async def turn() -> Sample:
        episode.SETTING.set(episode.SETTING.get(manager.recipe.setting))
        await episode.Episode(sample, sampling_params).generate()
        return sample

    return await on_loop(manager.loop, turn())


async def generate_and_rm(
    args: Any, sample: Sample, sampling_params: dict[str, Any], evaluation: bool = False
) -> Sample | Group:
    """A trajectory and, except under --group-rm, its reward."""
    manager = _manager()
    recipe = replace(
        manager.recipe,
        args=args,
        sampling=sampling_params,
        generate_path=args.custom_generate_function_path,
        evaluation=evaluation,
    )

    async def make() -> Group:
        scope = TICKET.get(Ticket()).scope
        pieces = [sample] if sample.finished else await generate_trajectory(sample, recipe, scope)
        if not recipe.score_by_group:
            await recipe.score([piece for piece in pieces if piece.finished])
        return pieces

    pieces = await on_loop(manager.loop, make())
    return pieces[0] if len(pieces) == 1 else pieces


def generate_rollout(
    args: Any, rollout_id: int, data_source: Any, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    """It follows the run's options, not changes to `args`."""
    manager = _manager()
    if _is_running_here(manager.loop):
        raise SlimerlError("generate_rollout blocks, so the function that calls it must be a plain `def`")
    if evaluation:
        results = run(on_loop(manager.loop, manager.evaluate_sets()))
        keys = {spec.name: spec.reward_key for spec, _ in manager.eval_sets}
        return RolloutFnEvalOutput(evaluation_data(results, keys))
    ledger = manager.ledger if isinstance(data_source, RolloutSource) else Ledger(data_source)
    rollout = run(on_loop(manager.loop, manager.collect(rollout_id, ledger)))
    return RolloutFnTrainOutput(rollout.groups, rollout.metrics)


def _manager() -> RolloutManager:
    manager = running_manager()
    if not manager or not manager.dispatcher:
        raise SlimerlError("slime.rollout.sglang_rollout works only in the driver of a run that has engines")
    return manager


def _is_running_here(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
