"""Gives engines the trainer's weights, each by its own transport. Only the driver talks to engines."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from slimerl.engine.pool import Engine, EnginePool
from slimerl.plan.lora_plan import engine_targets
from slimerl.plan.plan import LoraPlan
from slimerl.system import export_folder
from slimerl.system.concurrency import cancel
from slimerl.tracking.stopwatch import Stopwatch
from slimerl.types.engine import EngineClient
from slimerl.types.errors import EngineRefused, EngineUnavailable, SlimerlError
from slimerl.types.hooks import Hooks
from slimerl.types.trainer import Ranks, TensorInfo, TrainerRank
from slimerl.update_weight.transports import Broadcast, Delivery, Ipc

type Lives = dict[Engine, EngineClient]  # each engine's client when the update began


@dataclass
class WeightUpdater:
    pool: EnginePool
    ranks: Ranks
    buckets: list[list[TensorInfo]]
    hooks: Hooks
    watch: Stopwatch
    run_dir: Path

    def __post_init__(self) -> None:
        self.options, plan = self.pool.config.weights, self.pool.plan
        self.ipc, self.broadcast = Ipc(plan), Broadcast(plan, self.ranks, self.pool, self.buckets)
        self.folder = Path(self.options.update_weight_disk_dir or self.run_dir / "weights").resolve()

    async def update(self, version: int) -> None:
        with self.watch("update_weights"):
            await self.push(self.pool.alive(), version)

    async def push(self, engines: list[Engine], version: int) -> None:
        """The engines must be idle. One that fails is marked dead, and the others go on."""
        lives = {engine: engine.client for engine in engines if not engine.frozen}
        if not lives:
            return
        if adapter := self.pool.plan.adapter:
            await self._as_an_adapter(lives, adapter)
        elif self.options.update_weight_transport == "disk":
            await self._through_disk(lives, version)
        else:
            await self._in_buckets(lives)

        async def seal(engine: Engine) -> None:
            await engine.client.flush()  # no key or value of the old weights may be used
            await engine.client.set_version(version)
            engine.version = version

        await self.pool.call_each(_survivors(lives), seal)

    async def check(self, engines: list[Engine], version: int, as_loaded: bool) -> None:
        """Engines that have just loaded the trainer's checkpoint themselves are an independent reference.
        Otherwise the reference is a first update, and the check is that a second one restores everything."""
        engines = [engine for engine in engines if not engine.frozen]
        if not as_loaded:
            await self.push(engines, version)
        for action in ("snapshot", "reset_tensors", "compare"):
            if action == "compare":
                await self.push(engines, version)
            for engine in engines:
                try:
                    await engine.client.check_weights(action)
                except (EngineRefused, EngineUnavailable) as error:
                    raise SlimerlError(
                        f"--check-weight-update-equal failed on {engine.name}: {error}"
                    ) from None

    async def _in_buckets(self, lives: Lives) -> None:
        remote = [engine for engine in lives if engine.plan.transport == "broadcast"]
        await self.pool.call_each(remote, self.broadcast.connect)
        await self.pool.call_each(_survivors(lives), lambda engine: engine.client.begin_update())
        indices = self.ipc.device_indices(list(lives))
        transports = {engine: self.broadcast if engine in remote else self.ipc for engine in lives}

        async def deliver(offers: dict[Engine, Delivery]) -> None:
            await self.pool.call_each(filter(offers.get, _survivors(lives)), lambda engine: offers[engine]())
            for engine in remote:
                await self.broadcast.drop_if_dead(engine)

        sending = asyncio.ensure_future(deliver({}))
        try:
            for bucket in range(len(self.buckets)):  # each is gathered while the one before it is sent
                handles = await self.ranks.each(TrainerRank.stage, [(bucket, x) for x in indices])
                await sending
                offers = {e: await transports[e].offer(e, bucket, handles) for e in _survivors(lives)}
                sending = asyncio.ensure_future(deliver(offers))
            await sending
        finally:
            await cancel([sending])
        await self.pool.call_each(_survivors(lives), lambda engine: engine.client.end_update())
        await self.ranks.all(TrainerRank.unstage)

    async def _as_an_adapter(self, lives: Lives, adapter: LoraPlan) -> None:
        """SGLang has no broadcast for adapters, so an engine on other devices gets the bytes in a request."""
        indices = self.ipc.device_indices(list(lives))
        handles = await self.ranks.each(TrainerRank.stage, [(0, x) for x in indices])
        remote = [engine for engine in lives if engine.plan.transport != "ipc"]
        copy = await self.ranks.one(0, TrainerRank.copy_staged, 0) if remote else None
        config = adapter.peft_config(engine_targets(adapter))

        async def load(engine: Engine) -> None:
            own = [copy] * engine.ranks if engine in remote else self.ipc.own(engine, handles)
            await engine.client.load_adapter(config, own)

        await self.pool.call_each(_survivors(lives), load)
        await self.ranks.all(TrainerRank.unstage)

    async def _through_disk(self, lives: Lives, version: int) -> None:
        folder = self.folder / f"weight_v{version:06}"
        await self.ranks.all(TrainerRank.export, folder)
        if self.hooks.weights_written:
            self.hooks.weights_written(folder, [client.url for client in lives.values()])
        await self.pool.call_each(_survivors(lives), lambda engine: engine.client.update_from_disk(folder))
        if not self.options.update_weight_disk_keep_files:
            export_folder.remove(folder)


def _survivors(lives: Lives) -> list[Engine]:
    return [engine for engine, client in lives.items() if engine.lives_as(client)]
