"""Moves the trainer's memory and the engines' memory off the GPUs that they share, and back.

It decides nothing about when: `Colocation` and `EngineRecovery` call it while they hold the turn's lock.
Each method does nothing where the Plan does not offload that side.
"""

import contextlib
from collections.abc import AsyncIterator

from slimerl.engine.dispatcher import Dispatcher
from slimerl.engine.health import State
from slimerl.engine.pool import EnginePool
from slimerl.engine.state import Engine
from slimerl.plan.plan import Plan
from slimerl.tracking.stopwatch import Stopwatch
from slimerl.types.engine import MemoryTag
from slimerl.types.trainer import Part, Ranks, TrainerRank

# SGLang releases its graphs only under SGLANG_MEMORY_SAVER_CUDA_GRAPH, and the Plan counts them otherwise.
CACHE_TAGS: list[MemoryTag] = ["kv_cache", "cuda_graph"]


class GpuMemory:
    """Offloads and restores the trainer and the colocated engines."""

    def __init__(
        self, *, plan: Plan, ranks: Ranks | None, dispatcher: Dispatcher | None, watch: Stopwatch
    ) -> None:
        self._ranks = ranks
        self._dispatcher = dispatcher
        self._watch = watch
        self._offloads_trainer = bool(plan.trainer and plan.trainer.offload)
        self._offloads_engines = bool(plan.generation and plan.generation.offload)
        self._engine_weights_stay = bool(plan.adapter and plan.adapter.base_stays)
        self._released: list[Engine] = []  # the engines that have memory to take back

    @property
    def is_taken_in_turns(self) -> bool:
        """Whether either side gives up its memory for the other."""
        return self._offloads_trainer or self._offloads_engines

    async def offload_trainer(self, *parts: Part) -> None:
        """Move these parts of the trainer to host memory. A trainer that stays only frees its caches."""
        if self._ranks and self.is_taken_in_turns:
            moved = list(parts) if self._offloads_trainer else []
            with self._watch("sleep"):
                await self._ranks.all(TrainerRank.offload, moved)

    async def onload_trainer(self, *parts: Part) -> None:
        """Move these parts of the trainer back to its GPUs."""
        if self._ranks and self._offloads_trainer:
            with self._watch("wake_up"):
                await self._ranks.all(TrainerRank.onload, list(parts))

    async def give_to_trainer(self) -> None:
        """Release the engines' memory and wake the trainer. Those engines serve again after an update."""
        if self._dispatcher and self._offloads_engines:
            tags: list[MemoryTag] = CACHE_TAGS if self._engine_weights_stay else ["weights", *CACHE_TAGS]
            with self._watch("sleep"):
                async with self._dispatcher.paused():
                    engines = _colocated(self._dispatcher.pool)
                    for engine in engines:
                        engine.health.state = State.STALE
                    await self._release(engines, tags)
        await self.onload_trainer("weights", "optimizer")

    async def resume_engine_weights(self) -> None:
        """Give the released engines memory for their weights, which an update must then fill."""
        if not self._engine_weights_stay:
            await self._resume(["weights"])

    async def resume_engine_caches(self) -> None:
        """Give the released engines the rest of their memory."""
        await self._resume(CACHE_TAGS)
        self._released = []

    @contextlib.asynccontextmanager
    async def trainer_weights_loaded(self) -> AsyncIterator[None]:
        """Keep the trainer's weights on its GPUs for a while, outside the trainer's turn."""
        async with self._caches_released():
            await self.onload_trainer("weights")
            yield
            await self.offload_trainer("weights")

    @contextlib.asynccontextmanager
    async def _caches_released(self) -> AsyncIterator[None]:
        """Release the engines' KV caches, to make room for the trainer's weights.

        Engines that start beside an offloaded trainer take the memory that those weights need.
        """
        if not (self._dispatcher and self._offloads_trainer and self._offloads_engines):
            yield
            return
        async with self._dispatcher.paused():
            await self._release(_colocated(self._dispatcher.pool), ["kv_cache"])
            yield
            await self._resume(["kv_cache"])
            self._released = []

    async def _release(self, engines: list[Engine], tags: list[MemoryTag]) -> None:
        assert self._dispatcher
        self._released = engines
        await self._dispatcher.pool.call_each(engines, lambda engine: engine.client.release(tags))

    async def _resume(self, tags: list[MemoryTag]) -> None:
        if self._dispatcher and self._released:
            with self._watch("wake_up"):
                await self._dispatcher.pool.call_each(
                    self._released, lambda engine: engine.client.resume(tags)
                )


def _colocated(pool: EnginePool) -> list[Engine]:
    return [engine for engine in pool.alive() if engine.plan.colocated]
