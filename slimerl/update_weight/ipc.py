"""Lets each rank of a colocated engine read buckets in the memory of the trainer rank on its device."""

import asyncio
import secrets
from collections.abc import Sequence

from slimerl.engine.pool import EnginePool
from slimerl.engine.state import Engine
from slimerl.system.concurrency import cancel
from slimerl.types.engine import Json
from slimerl.types.trainer import Portion, Ranks, TrainerRank
from slimerl.update_weight.recipients import Recipients
from slimerl.update_weight.streaming import Outlet, Stream

type Handles = list[str | None]  # of one staged bucket, by trainer rank

# With any other value of these settings, SGLang may put any expert on any rank.
EXPERTS_IN_ORDER = {
    "pp_size": 1,
    "moe_dp_size": 1,
    "dwdp_size": 1,
    "enable_eplb": False,
    "ep_num_redundant_experts": 0,
    "init_expert_location": "trivial",
    "elastic_ep_backend": None,
}


class Ipc:
    """Updates the colocated engines, by CUDA IPC or, on a CPU, by shared memory."""

    def __init__(self, pool: EnginePool, ranks: Ranks) -> None:
        assert pool.plan.trainer
        self._pool = pool
        self._ranks = ranks
        self._rank_of_slot = {slot: rank for rank, slot in enumerate(pool.plan.trainer.slots)}

    async def update(self, recipients: Recipients) -> None:
        """Give all buckets to each of the colocated engines that stays alive."""
        readers = Recipients([engine for engine in recipients.survivors() if engine.plan.transport == "ipc"])
        if not readers.engines:
            return
        count, *_ = await self._ranks.all(TrainerRank.choose_receivers, self._portions(readers.engines))
        if len(self._rank_of_slot) > 1 and all(each.client.takes_whole_updates for each in readers.engines):
            await self._through_pipes(readers)
        else:
            await self._bucket_by_bucket(readers, count)
        await self._ranks.all(TrainerRank.unstage)

    def device_indices(self, engines: list[Engine]) -> list[int | None]:
        """Return, for each trainer rank, the index by which the engine on its device knows that device.

        It is None for a rank whose bucket none of these engines reads.
        """
        one_device = self._pool.plan.reservation.single_gpu
        index_of_slot = {}
        for engine in engines:
            if engine.plan.transport != "ipc":
                continue
            bundles = [slot.bundle for slot in engine.plan.slots]
            for position, slot in enumerate(engine.plan.slots):
                index_of_slot[slot] = 0 if one_device else bundles[:position].count(slot.bundle)
        return [index_of_slot.get(slot) for slot in self._rank_of_slot]

    def of_engine[T](self, engine: Engine, by_rank: Sequence[T]) -> list[T]:
        """Return the entries of the trainer ranks on the engine's devices, in the order of its own ranks."""
        return [by_rank[self._rank_of_slot[slot]] for slot in engine.plan.slots]

    async def stage(self, bucket: int, device_indices: list[int | None]) -> Handles:
        """Make the trainer gather the bucket, and return the handles of the ranks that an engine reads."""
        return await self._ranks.each(TrainerRank.stage, [(bucket, index) for index in device_indices])

    def _portions(self, engines: list[Engine]) -> list[Portion | None]:
        """Return, for each trainer rank, what the engine's rank on its device loads."""
        portion_of_slot = {}
        for engine in engines:
            count = _expert_parallel_size(engine.settings)
            for position, slot in enumerate(engine.plan.slots):
                portion_of_slot[slot] = Portion(position * count // len(engine.plan.slots), count)
        return [portion_of_slot.get(slot) for slot in self._rank_of_slot]

    async def _through_pipes(self, readers: Recipients) -> None:
        """Let each trainer rank hand its buckets to the engine's rank itself."""
        all_ranks = range(len(self._rank_of_slot))
        outlets = [
            Outlet(secrets.token_hex(6), self.of_engine(engine, all_ranks), Recipients([engine]))
            for engine in readers.survivors()
        ]
        names = {rank: outlet.name for outlet in outlets for rank in outlet.ranks}
        indices = self.device_indices(readers.engines)
        pipes = await self._ranks.each(
            TrainerRank.open_pipe, [(names.get(rank), indices[rank]) for rank in all_ranks]
        )

        async def receive(outlet: Outlet, engine: Engine) -> None:
            await engine.client.update_from_pipes(self.of_engine(engine, pipes))

        await Stream(self._pool, self._ranks, outlets, receive).run()
        await self._ranks.all(TrainerRank.close_outlets, [outlet.name for outlet in outlets])

    async def _bucket_by_bucket(self, readers: Recipients, count: int) -> None:
        """Pass the handles on ourselves. Each bucket is gathered while the one before it is delivered."""
        await self._pool.call_each(readers.survivors(), lambda engine: engine.client.begin_update())
        device_indices = self.device_indices(readers.engines)

        async def deliver(handles: Handles) -> None:
            engines = [engine for engine in readers.survivors() if all(self.of_engine(engine, handles))]
            await self._pool.call_each(
                engines, lambda engine: engine.client.update_from_handles(self.of_engine(engine, handles))
            )

        delivering = asyncio.ensure_future(asyncio.sleep(0))  # nothing comes before the first bucket
        try:
            for bucket in range(count):
                handles = await self.stage(bucket, device_indices)
                await delivering
                delivering = asyncio.ensure_future(deliver(handles))
            await delivering
        finally:
            await cancel([delivering])
        await self._pool.call_each(readers.survivors(), lambda engine: engine.client.end_update())


def _expert_parallel_size(settings: Json) -> int:
    """Return into how many equal runs an engine divides each layer's experts, by its own account."""
    if any(settings.get(name, value) != value for name, value in EXPERTS_IN_ORDER.items()):
        return 1
    return settings.get("ep_size", 1)
