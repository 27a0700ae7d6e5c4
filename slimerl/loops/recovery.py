"""Brings an engine into service between the trainer's turns, at the run's start and after a death."""

import asyncio
from collections.abc import Awaitable, Callable

from slimerl.engine.health import State
from slimerl.engine.state import Engine
from slimerl.loops.admission import Admission
from slimerl.loops.colocation import Colocation
from slimerl.system.concurrency import watched
from slimerl.update_weight.updater import WeightUpdater


class EngineRecovery:
    """Restarts dead engines, and gives new ones their weights. `weights` is None in a run with no trainer."""

    def __init__(
        self, *, colocation: Colocation, admission: Admission, weights: WeightUpdater | None
    ) -> None:
        self.pool = admission.dispatcher.pool
        self._lock = colocation.lock
        self._memory = colocation.memory
        self._admission = admission
        self._weights = weights
        self._run_is_ending = asyncio.Event()

    def supervisors(self, report: Callable[[str], None]) -> list[Awaitable[None]]:
        """Return a coroutine for each engine, which restarts the engine when it dies.

        The coroutine raises once the engine may not restart again.
        """
        return [self.pool.supervise(engine, self._restart, report) for engine in self.pool.engines]

    def give_way(self) -> None:
        """Abandon any restart that holds the lock, so that the run can save and end."""
        self._run_is_ending.set()

    async def first_update(self, engines: list[Engine], check: bool = False, as_loaded: bool = False) -> None:
        """Give the current weights to engines that have just started, and let them serve.

        `check` is --check-weight-update-equal. `as_loaded` says that the engines have loaded the trainer's
        checkpoint themselves.
        """
        async with self._lock:
            stale = [engine for engine in engines if engine.health.state is State.STALE]
            if self._weights and stale:
                async with self._memory.trainer_weights_loaded():
                    if check:
                        await self._weights.check(stale, self.pool.version, as_loaded)
                    else:
                        await self._weights.push(stale, self.pool.version)
            await self._admission.admit(stale)

    async def _restart(self, engine: Engine) -> str | None:
        """Restart a dead engine and give it the weights. Returns what went wrong, if anything did."""
        if engine.plan.colocated and self._memory.is_taken_in_turns:
            failure = await self._revive_on_a_shared_gpu(engine)
        else:
            failure = await self.pool.revive(engine)
        if not failure:
            await self.first_update([engine])
        return failure

    async def _revive_on_a_shared_gpu(self, engine: Engine) -> str | None:
        """Start an engine between the trainer's turns.

        A start takes minutes, so it is abandoned if the run needs the lock for its last save.
        """
        async with self._lock:
            failure = await watched(self.pool.revive(engine), self._run_is_ending.wait())
            if not self._run_is_ending.is_set():
                return failure
            if engine.process:
                await engine.process.stop()
        return await asyncio.Future()  # the run's end cancels this
