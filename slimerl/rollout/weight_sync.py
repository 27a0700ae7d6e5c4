"""Gives engines the trainer's weights, each by its own transport. Only the driver talks to engines."""

import asyncio
import contextlib
import secrets
from argparse import Namespace
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, Protocol

from slimerl.backend import TensorInfo
from slimerl.cluster.actor_group import ActorGroup
from slimerl.concurrency import cancel
from slimerl.config.options import Config
from slimerl.config.plan import Plan
from slimerl.data import export_folder
from slimerl.errors import SlimerlError
from slimerl.plugins import hook
from slimerl.rollout.client import EngineClient, EngineRefused, EngineUnavailable
from slimerl.rollout.fleet import Engine, Fleet
from slimerl.rollout.health import State

type Handles = list[str | None]  # of one staged bucket, by trainer rank


class BucketTransport(Protocol):
    async def prepare(self, engine: Engine) -> None:
        """Before the first bucket."""

    async def offer(self, engine: Engine, bucket: int, handles: Handles) -> tuple[str, dict[str, Any]]:
        """Does the trainer's part, and returns the route and body that make the engine take the bucket."""


class Ipc:
    """Each engine rank reads the bucket of the trainer rank on its device."""

    def __init__(self, plan: Plan) -> None:
        assert plan.trainer and plan.generation
        self.rank_of = {slot: rank for rank, slot in enumerate(plan.trainer.slots)}

    async def prepare(self, engine: Engine) -> None: ...

    def device_indices(self, engines: list[Engine]) -> dict[int, int]:
        """For the ranks that share a bucket: the index by which their engine knows their device."""
        return {
            self.rank_of[slot]: sum(other.bundle == slot.bundle for other in engine.plan.slots[:i])
            for engine in engines
            if engine.plan.transport == "ipc"
            for i, slot in enumerate(engine.plan.slots)
        }

    async def offer(self, engine: Engine, bucket: int, handles: Handles) -> tuple[str, dict[str, Any]]:
        mine = [handles[self.rank_of[slot]] for slot in engine.plan.slots]
        return "/update_weights_from_tensor", {
            "serialized_named_tensors": mine,
            "load_format": "flattened_bucket",
        }


class Broadcast:
    """Every rank has each whole bucket, so the engines are spread over the ranks and fed in parallel."""

    def __init__(
        self, plan: Plan, trainer: ActorGroup, fleet: Fleet, buckets: list[list[TensorInfo]]
    ) -> None:
        self.plan, self.trainer, self.buckets = plan, trainer, buckets
        self.sender = {engine: i % len(trainer.members) for i, engine in enumerate(fleet.engines)}
        self.links: dict[Engine, tuple[str, EngineClient]] = {}

    async def prepare(self, engine: Engine) -> None:
        await self.drop_if_dead(engine)
        if engine in self.links:
            return
        name, rank = f"slimerl-{secrets.token_hex(6)}", self.sender[engine]
        address, client = self.trainer.address(rank), engine.client
        port = await self.trainer.one(rank, "open_link", name, address, engine.ranks)
        self.links[engine] = name, client
        group = {"group_name": name, "rank_offset": 1, "world_size": engine.ranks + 1}
        backend = "nccl" if self.plan.device == "cuda" else "gloo"
        await client.call(
            "/init_weights_update_group",
            group | {"master_address": address, "master_port": port, "backend": backend},
        )

    async def offer(self, engine: Engine, bucket: int, handles: Handles) -> tuple[str, dict[str, Any]]:
        name, contents = self.links[engine][0], self.buckets[bucket]
        await self.trainer.one(self.sender[engine], "send", name, bucket)
        return "/update_weights_from_distributed", {
            "names": [tensor for tensor, _ in contents],
            "shapes": [shape for _, shape in contents],
            "dtypes": [self.plan.dtype] * len(contents),
            "group_name": name,
            "load_format": "flattened_bucket",
        }

    async def drop_if_dead(self, engine: Engine) -> None:
        if engine in self.links and (
            engine.health.state is State.DOWN or self.links[engine][1] is not engine.client
        ):
            await self.trainer.one(self.sender[engine], "drop_link", self.links.pop(engine)[0])

    async def close(self) -> None:
        """An external engine outlives us, and would keep the group."""
        for engine, (name, client) in self.links.items():
            with contextlib.suppress(EngineUnavailable, EngineRefused):
                if engine.process is None:
                    await client.call("/destroy_weights_update_group", {"group_name": name}, seconds=5)


class WeightSync:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        args: Namespace,
        trainer: ActorGroup,
        fleet: Fleet,
        buckets: list[list[TensorInfo]],
        run_dir: Path,
    ) -> None:
        self.config, self.args, self.trainer, self.fleet = config, args, trainer, fleet
        self.count = len(buckets)
        self.ipc, self.broadcast = Ipc(plan), Broadcast(plan, trainer, fleet, buckets)
        self.transports: dict[Any, BucketTransport] = {"ipc": self.ipc, "broadcast": self.broadcast}
        self.folder = Path(config.weights.update_weight_disk_dir or run_dir / "weights").resolve()

    async def push(self, engines: list[Engine], version: int) -> None:
        """The engines must be idle. One that fails is marked dead, and the others go on."""
        lives = {engine: engine.client for engine in engines}
        if self.config.weights.update_weight_transport == "disk":
            await self._through_disk(lives, version)
        else:
            await self._in_buckets(lives)

        async def seal(engine: Engine) -> None:
            await engine.client.flush()  # no key or value of the old weights may be used
            await engine.client.call(
                "/update_weight_version", {"new_version": str(version), "abort_all_requests": False}
            )
            if (reported := (await engine.client.call("/model_info"))["weight_version"]) != str(version):
                raise EngineRefused(f"it reports weight version {reported}, not {version}")
            engine.version = version

        await self.fleet.tell(_same(lives), seal)

    async def check(self, engines: list[Engine], version: int, as_loaded: bool) -> None:
        """Engines that have just loaded the trainer's checkpoint themselves are an independent reference.
        Otherwise the reference is a first update, and the check is that a second one restores everything."""
        if not as_loaded:
            await self.push(engines, version)
        for action in ("snapshot", "reset_tensors", "compare"):
            if action == "compare":
                await self.push(engines, version)
            for engine in engines:
                try:
                    await engine.client.call("/weights_checker", {"action": action})
                except (EngineRefused, EngineUnavailable) as error:
                    raise SlimerlError(
                        f"--check-weight-update-equal failed on {engine.name}: {error}"
                    ) from None

    async def _in_buckets(self, lives: dict[Engine, EngineClient]) -> None:
        await self.fleet.tell(lives, lambda engine: self.transports[engine.plan.transport].prepare(engine))
        indices, ranks = self.ipc.device_indices(list(lives)), range(len(self.trainer.members))

        async def deliver(offers: dict[Engine, tuple[str, dict[str, Any]]]) -> None:
            def take(engine: Engine) -> Awaitable[Any]:
                route, body = offers[engine]
                return lives[engine].call(route, body | {"flush_cache": False})

            await self.fleet.tell([engine for engine in _same(lives) if engine in offers], take)
            for engine in lives:
                await self.broadcast.drop_if_dead(engine)

        sending = asyncio.ensure_future(deliver({}))
        try:
            for bucket in range(self.count):  # each is gathered while the one before it is sent
                handles = await self.trainer.each("stage", [(bucket, indices.get(rank)) for rank in ranks])
                await sending
                offers = {
                    e: await self.transports[e.plan.transport].offer(e, bucket, handles) for e in _same(lives)
                }
                sending = asyncio.ensure_future(deliver(offers))
            await sending
        finally:
            await cancel([sending])
        await self.trainer.all("unstage")

    async def _through_disk(self, lives: dict[Engine, EngineClient], version: int) -> None:
        folder = self.folder / f"weight_v{version:06}"
        await self.trainer.all("export", folder)
        if written := hook(self.config.plugins.custom_update_weight_post_write_path):
            written(self.args, str(folder), [client.url for client in lives.values()])
        body = {"model_path": str(folder), "load_format": "safetensors", "flush_cache": False}
        await self.fleet.tell(
            _same(lives), lambda engine: engine.client.call("/update_weights_from_disk", body)
        )
        if not self.config.weights.update_weight_disk_keep_files:
            export_folder.remove(folder)


def _same(lives: dict[Engine, EngineClient]) -> list[Engine]:
    """An engine that died and came back in the meantime has missed a part."""
    return [
        engine
        for engine, client in lives.items()
        if engine.client is client and engine.health.state is not State.DOWN
    ]
