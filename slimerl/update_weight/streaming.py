"""Watches over an update in which the trainer's ranks and the engines pass all buckets among themselves.

The driver makes no call for a bucket. It only tells the ranks to stop waiting for an engine that has died.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from slimerl.engine.pool import EnginePool
from slimerl.engine.state import Engine
from slimerl.system.concurrency import cancel, now, together
from slimerl.types.errors import EngineRefused
from slimerl.types.trainer import Ranks, TrainerRank
from slimerl.update_weight.recipients import Recipients

POLL_SECONDS = 0.25


@dataclass(eq=False)
class Outlet:
    """The way by which buckets reach some engines: a broadcast group, or the pipes to one engine's ranks."""

    name: str
    ranks: list[int]  # the trainer ranks that send
    members: Recipients
    failure: str | None = None
    closed: bool = False

    @property
    def is_shared(self) -> bool:
        return len(self.members.engines) > 1

    @property
    def is_intact(self) -> bool:
        return not self.failure and not self.closed and self.members.all_survive()

    async def close(self, ranks: Ranks) -> None:
        self.closed = True
        await together(ranks.one(rank, TrainerRank.close_outlets, [self.name]) for rank in self.ranks)


class Stream[O: Outlet]:
    """One update through these outlets. `receive` makes an engine take all buckets from its outlet.

    If an outlet fails, its engine counts as dead. But the engines of a shared outlet live on, with a part of
    the update, as long as they answer.
    """

    def __init__(
        self,
        pool: EnginePool,
        ranks: Ranks,
        outlets: list[O],
        receive: Callable[[O, Engine], Awaitable[None]],
    ) -> None:
        self._pool = pool
        self._ranks = ranks
        self._outlets = outlets
        self._receive = receive
        self._timeout = pool.faults.distributed_timeout_minutes * 60
        self._deadline = now() + self._timeout  # for the next bucket
        self._gathered = 0
        self._receiving = {engine: outlet for outlet in outlets for engine in outlet.members.survivors()}

    async def run(self) -> None:
        """Return once each outlet has either passed on all buckets, or is closed."""
        calls = asyncio.ensure_future(self._pool.call_each(list(self._receiving), self._take))
        try:
            while await self._close_broken() and not await self._send():
                if calls.done():
                    calls.result()  # raises what no engine is to blame for
            while self._receiving and not calls.done():
                await asyncio.wait([calls], timeout=POLL_SECONDS)
                await self._check_deadline(set(self._receiving.values()))
                await self._close_broken()
            await calls
            await self._close_broken()
        finally:
            await cancel([calls])

    async def _take(self, engine: Engine) -> None:
        outlet = self._receiving[engine]
        try:
            await self._receive(outlet, engine)
        except EngineRefused as error:
            if not outlet.is_shared:
                raise
            outlet.failure = outlet.failure or f"{engine.name} failed: {error}"
        finally:
            del self._receiving[engine]

    async def _send(self) -> bool:
        """Let the ranks send until they have to wait for an engine. Tell whether they have finished."""
        outlets = {outlet.name: outlet for outlet in self._outlets if not outlet.closed}
        reports = await self._ranks.all(TrainerRank.send_buckets, list(outlets))
        if reports[0].gathered > self._gathered:
            self._gathered = reports[0].gathered
            self._deadline = now() + self._timeout
        for report in reports:
            for name, error in report.errors.items():
                outlets[name].failure = error
        await self._check_deadline({outlets[name] for report in reports for name in report.late})
        return reports[0].finished

    async def _check_deadline(self, late: set[O]) -> None:
        """Give up on the outlets that hold the update up, if no bucket has moved for too long."""
        if now() < self._deadline:
            return
        self._deadline = now() + self._timeout
        failure = f"no bucket was taken within --distributed-timeout-minutes {self._timeout / 60:g}"
        for outlet in late:
            outlet.failure = outlet.failure or failure
            if outlet.closed:  # its engines have had the time to notice that
                for engine in outlet.members.survivors():
                    if engine in self._receiving:
                        await self._pool.fail(engine, f"is stuck in a weight update: {failure}")

    async def _close_broken(self) -> bool:
        """Close each outlet that has failed or lost an engine. Tell whether any is left."""
        for outlet in self._outlets:
            if outlet.closed or outlet.is_intact:
                continue
            if not outlet.is_shared:
                for engine in outlet.members.survivors():
                    await self._pool.fail(engine, f"failed in a weight update: {outlet.failure}")
            await outlet.close(self._ranks)
        return not all(outlet.closed for outlet in self._outlets)
