"""Whose turn it is. The trainer and the engines hand over GPU memory and weights only here.

One lock covers a trainer's turn from its first step to the end of the weight update, so a restarted engine
never gets weights that are half trained, nor starts on a GPU that the trainer is using.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from slimerl.backend import Part
from slimerl.cluster.actor_group import ActorGroup
from slimerl.config.plan import Plan
from slimerl.data.sample import Sample
from slimerl.loops.stopwatch import Stopwatch
from slimerl.rollout.dispatcher import Dispatcher
from slimerl.rollout.fleet import Engine
from slimerl.rollout.health import State
from slimerl.rollout.probes import take_probes
from slimerl.rollout.weight_sync import WeightSync


class Turns:
    def __init__(
        self, plan: Plan, trainer: ActorGroup | None, dispatcher: Dispatcher | None, watch: Stopwatch
    ) -> None:
        self.trainer, self.dispatcher, self.watch = trainer, dispatcher, watch
        self.sync: WeightSync | None = None
        self.lock = asyncio.Lock()
        self._parks_trainer = bool(plan.trainer and plan.trainer.offload)
        self._parks_engines = bool(plan.generation and plan.generation.offload)
        self._probes = bool(plan.generation and plan.generation.probe_weights)
        self._parked: list[Engine] = []

    @contextlib.asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        """Must end with `publish`."""
        async with self.lock:
            await self.give_to_trainer()
            yield

    async def give_to_trainer(self) -> None:
        if self.dispatcher and self._parks_engines:
            fleet = self.dispatcher.fleet
            self._parked = [engine for engine in fleet.alive() if engine.plan.colocated]
            with self.watch("sleep"):
                async with self.dispatcher.paused():
                    await fleet.tell(self._parked, _park)
        await self._wake("weights", "optimizer")

    async def publish(self, version: int) -> None:
        """Gives the engines the trainer's weights, and the GPUs."""
        if not self.dispatcher:
            return await self.sleep("weights", "optimizer")
        fleet = self.dispatcher.fleet
        await self.sleep("optimizer")
        async with self.dispatcher.paused():
            await self._resume(["weights"])
            engines = fleet.alive()
            if self.sync:
                with self.watch("update_weights"):
                    await self.sync.push(engines, version)
            await self.sleep("weights")
            await self._resume(["kv_cache", "cuda_graph"])
            fleet.version, self._parked = version, []
            await self._admit(engines)

    async def welcome(self, engines: list[Engine], check: bool = False, as_loaded: bool = False) -> None:
        """Gives the current weights to engines that have just started, outside a trainer's turn."""
        assert self.dispatcher
        async with self.lock:
            engines = [engine for engine in engines if engine.health.state is State.STALE]
            version = self.dispatcher.fleet.version
            if self.sync and engines:
                async with self._caches_released():
                    await self._wake("weights")
                    await (
                        self.sync.check(engines, version, as_loaded)
                        if check
                        else self.sync.push(engines, version)
                    )
                    await self.sleep("weights")
            await self._admit(engines)

    async def recover(self, engine: Engine) -> str | None:
        assert self.dispatcher
        shares_gpu = engine.plan.colocated and (self._parks_trainer or self._parks_engines)
        async with self.lock if shares_gpu else contextlib.nullcontext():
            failure = await self.dispatcher.fleet.revive(engine)
        if not failure:
            await self.welcome([engine])
        return failure

    async def sleep(self, *parts: Part) -> None:
        if self.trainer and (self._parks_trainer or self._parks_engines):
            with self.watch("sleep"):
                await self.trainer.all("sleep", list(parts) * self._parks_trainer)

    @contextlib.asynccontextmanager
    async def _caches_released(self) -> AsyncIterator[None]:
        """Engines that started beside a parked trainer have left no room for its weights."""
        if not (self.dispatcher and self._parks_trainer and self._parks_engines):
            yield
            return
        fleet = self.dispatcher.fleet
        async with self.dispatcher.paused():
            self._parked = [engine for engine in fleet.alive() if engine.plan.colocated]
            await fleet.tell(self._parked, lambda engine: _release(engine, ["kv_cache"]))
            yield
            await self._resume(["kv_cache"])
            self._parked = []

    async def _wake(self, *parts: Part) -> None:
        if self.trainer and self._parks_trainer:
            with self.watch("wake_up"):
                await self.trainer.all("wake", list(parts))

    async def _resume(self, tags: list[str]) -> None:
        if self.dispatcher and self._parked:
            with self.watch("wake_up"):
                await self.dispatcher.fleet.tell(
                    self._parked, lambda e: e.client.call("/resume_memory_occupation", {"tags": tags})
                )

    async def _admit(self, engines: list[Engine]) -> None:
        dispatcher = self.dispatcher
        assert dispatcher
        fleet = dispatcher.fleet
        current = [engine for engine in engines if not self.sync or engine.version == fleet.version]
        if self.sync and self._probes:
            with self.watch("update_weights"):
                await fleet.tell(current, lambda engine: take_probes(dispatcher, engine))
        fleet.admit(current)

    def probes(self) -> list[Sample]:
        engines = self.dispatcher.fleet.engines if self.dispatcher else []
        return [sample for engine in engines for sample in engine.probes]


async def _park(engine: Engine) -> None:
    engine.health.state = State.STALE  # releasing its memory discards its weights
    # The graphs go only if the user sets SGLANG_MEMORY_SAVER_CUDA_GRAPH, so the Plan counts them as staying.
    await _release(engine, ["weights", "kv_cache", "cuda_graph"])


async def _release(engine: Engine, tags: list[str]) -> None:
    await engine.client.flush()
    await engine.client.call("/release_memory_occupation", {"tags": tags})
