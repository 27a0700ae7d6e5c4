"""The two ways in which a bucket of weights goes from the trainer's ranks to an engine."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable
from functools import partial

from slimerl.engine.pool import Engine, EnginePool
from slimerl.plan.plan import Plan
from slimerl.types.engine import EngineClient
from slimerl.types.errors import EngineRefused, EngineUnavailable
from slimerl.types.trainer import Ranks, TensorInfo, TrainerRank

type Handles = list[str | None]  # of one staged bucket, by trainer rank
type Delivery = Callable[[], Awaitable[None]]  # makes the engine take a bucket


class Ipc:
    """Each engine rank reads the bucket of the trainer rank on its device."""

    def __init__(self, plan: Plan) -> None:
        assert plan.trainer
        self.rank_of = {slot: rank for rank, slot in enumerate(plan.trainer.slots)}

    def device_indices(self, engines: list[Engine]) -> list[int | None]:
        """For each rank that shares its bucket, the index by which its engine knows its device."""
        indices = {
            slot: sum(other.bundle == slot.bundle for other in engine.plan.slots[:i])
            for engine in engines
            if engine.plan.transport == "ipc"
            for i, slot in enumerate(engine.plan.slots)
        }
        return list(map(indices.get, self.rank_of))

    def own(self, engine: Engine, handles: Handles) -> Handles:
        return [handles[self.rank_of[slot]] for slot in engine.plan.slots]

    async def offer(self, engine: Engine, bucket: int, handles: Handles) -> Delivery:
        return partial(engine.client.update_from_handles, self.own(engine, handles))


class Broadcast:
    """Every rank has each whole bucket, so the engines are spread over the ranks and fed in parallel."""

    def __init__(self, plan: Plan, ranks: Ranks, pool: EnginePool, buckets: list[list[TensorInfo]]) -> None:
        assert plan.trainer
        self.plan, self.ranks, self.buckets = plan, ranks, buckets
        self.sender = {engine: i % len(plan.trainer.slots) for i, engine in enumerate(pool.engines)}
        self.groups: dict[Engine, tuple[str, EngineClient]] = {}

    async def connect(self, engine: Engine) -> None:
        await self.drop_if_dead(engine)
        if engine in self.groups:
            return
        name, rank = f"slimerl-{secrets.token_hex(6)}", self.sender[engine]
        address, client = self.ranks.address(rank), engine.client
        port = await self.ranks.one(rank, TrainerRank.open_broadcast, name, address, engine.ranks)
        self.groups[engine] = name, client
        backend = "nccl" if self.plan.device == "cuda" else "gloo"
        await client.join_group(name, address, port, engine.ranks, backend)

    async def offer(self, engine: Engine, bucket: int, handles: Handles) -> Delivery:
        name, client = self.groups[engine]
        await self.ranks.one(self.sender[engine], TrainerRank.send, name, bucket)
        return partial(client.update_from_group, name, self.buckets[bucket])

    async def drop_if_dead(self, engine: Engine) -> None:
        if engine in self.groups and not engine.lives_as(self.groups[engine][1]):
            await self.ranks.one(self.sender[engine], TrainerRank.close_broadcast, self.groups.pop(engine)[0])

    async def close(self) -> None:
        """An external engine outlives us, and would keep the group."""
        for engine, (name, client) in self.groups.items():
            with contextlib.suppress(EngineUnavailable, EngineRefused):
                if engine.process is None:
                    await client.leave_group(name)
