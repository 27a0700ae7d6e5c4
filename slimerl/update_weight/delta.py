"""Sends only what changed to the engines that hold the last update's weights, and all weights to the rest."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from slimerl.engine.pool import EnginePool
from slimerl.engine.state import Engine
from slimerl.types.delta import DeltaPart
from slimerl.types.engine import EngineClient
from slimerl.types.errors import log
from slimerl.types.hooks import Hooks
from slimerl.types.trainer import Ranks, TensorInfo, TrainerRank
from slimerl.update_weight.recipients import Recipients


@dataclass(frozen=True, kw_only=True)
class Sent:
    """What one update sent."""

    delta_bytes: int
    delta_ratio: float  # of the bytes of a whole update
    patched: list[Engine]  # the engines that took the delta
    whole: list[Engine]  # those that got all weights


@dataclass(kw_only=True)
class DeltaUpdates:
    """Tracks which engines hold the weights that the ranks last compared with.

    Those weights have a random name, which the engines know too and check for themselves.
    """

    pool: EnginePool
    ranks: Ranks
    hooks: Hooks
    folder: Path  # for the disk transport
    send_buckets: Callable[[Recipients, list[list[TensorInfo]]], Awaitable[None]]
    send_whole: Callable[[Recipients, int], Awaitable[None]]
    _name: str | None = None
    _holders: dict[Engine, EngineClient] = field(default_factory=dict)  # a restart changes the client

    def forget(self, engines: list[Engine]) -> None:
        """Make the next update send these engines all weights."""
        for engine in engines:
            self._holders.pop(engine, None)

    async def push(self, recipients: Recipients, version: int) -> Sent:
        """Bring the recipients to the trainer's weights."""
        base = self._name
        holders = self._holders
        # If this is cut short, nobody knows what the ranks have kept.
        self._name = None
        self._holders = {}
        by_rank = await self.ranks.all(TrainerRank.make_delta)
        parts = sorted((part for own in by_rank for part in own), key=lambda part: part.bucket)
        name = base if base and not parts else secrets.token_hex(8)
        if name == base:  # as when one engine is restarted, which leaves the others up to date
            self._holders = {engine: holders[engine] for engine in holders.keys() - set(recipients.engines)}
        self._name = name

        based = [engine for engine in recipients.survivors() if holders.get(engine) is engine.client]
        patched = []
        if base and based:
            patched = await self._patch(Recipients(based), parts, base=base, name=name, version=version)

        others = Recipients([engine for engine in recipients.survivors() if engine not in patched])
        if others.engines:
            await self.send_whole(others, version)
            await self.pool.call_each(others.survivors(), lambda engine: engine.client.name_weights(name))
        self._holders |= {engine: engine.client for engine in recipients.survivors()}
        return Sent(
            delta_bytes=sum(part.size for part in parts),
            delta_ratio=sum(part.ratio for part in parts),
            patched=patched,
            whole=others.engines,
        )

    async def _patch(
        self, recipients: Recipients, parts: list[DeltaPart], *, base: str, name: str, version: int
    ) -> list[Engine]:
        """Send the delta from the weights `base` to the weights `name`. Return the engines that took it."""
        checksums = [part.checksum for part in parts]
        ready = await self._accepting(recipients, lambda client: client.open_delta(base, checksums))
        if ready.engines and parts:
            if self.pool.config.weights.update_weight_transport == "disk":
                await self._through_disk(ready, parts, version)
            else:
                await self.ranks.all(TrainerRank.choose_delta, parts)
                await self.send_buckets(ready, [[part.as_tensor] for part in parts])
                await self.ranks.all(TrainerRank.choose_delta, [])
        patched = await self._accepting(ready, lambda client: client.close_delta(name))
        return patched.engines

    async def _accepting(
        self, recipients: Recipients, ask: Callable[[EngineClient], Awaitable[str | None]]
    ) -> Recipients:
        """Return the engines for which `ask` returns no refusal."""
        refusals = {}

        async def note(engine: Engine) -> None:
            if refusal := await ask(engine.client):
                log.warning(f"{engine.name} gets all weights in place of a delta: {refusal}")
                refusals[engine] = refusal

        await self.pool.call_each(recipients.survivors(), note)
        return Recipients([engine for engine in recipients.survivors() if engine not in refusals])

    async def _through_disk(self, recipients: Recipients, parts: list[DeltaPart], version: int) -> None:
        folder = self.folder / f"delta_v{version:06}"
        paths = [folder / part.file_name for part in parts]
        await self.ranks.all(TrainerRank.write_delta, folder)
        if self.hooks.weights_written:
            self.hooks.weights_written(folder, recipients.urls())
        await self.pool.call_each(recipients.survivors(), lambda engine: engine.client.read_delta(paths))
        if not self.pool.config.weights.update_weight_disk_keep_files:
            with contextlib.suppress(OSError):
                for path in paths:
                    path.unlink(missing_ok=True)
                folder.rmdir()
