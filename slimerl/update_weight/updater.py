"""Gives engines the trainer's weights, each by its own transport. Only the driver talks to engines."""

from dataclasses import dataclass
from pathlib import Path

from slimerl.engine.pool import EnginePool
from slimerl.engine.state import Engine
from slimerl.plan.lora_plan import engine_targets
from slimerl.plan.plan import LoraPlan
from slimerl.system import export_folder
from slimerl.tracking.stopwatch import Stopwatch
from slimerl.types.engine import WeightCheck
from slimerl.types.errors import EngineRefused, EngineUnavailable, SlimerlError
from slimerl.types.hooks import Hooks
from slimerl.types.trainer import Portion, Ranks, TensorInfo, TrainerRank
from slimerl.update_weight.broadcast import Broadcast
from slimerl.update_weight.delta import DeltaUpdates
from slimerl.update_weight.ipc import Ipc
from slimerl.update_weight.recipients import Recipients


@dataclass
class WeightUpdater:
    """Sends the trainer's weights to the policy's engines: in buckets, as an adapter, or through the disk."""

    pool: EnginePool
    ranks: Ranks
    buckets: list[list[TensorInfo]]
    hooks: Hooks
    watch: Stopwatch
    run_dir: Path

    def __post_init__(self) -> None:
        self.options = self.pool.config.weights
        self.ipc = Ipc(self.pool, self.ranks)
        self.broadcast = Broadcast(self.pool, self.ranks)
        self.folder = Path(self.options.update_weight_disk_dir or self.run_dir / "weights").resolve()
        self.deltas = None
        if self.pool.plan.generation and self.pool.plan.generation.delta:
            self.deltas = DeltaUpdates(
                pool=self.pool,
                ranks=self.ranks,
                hooks=self.hooks,
                folder=self.folder,
                send_buckets=self._in_buckets,
                send_whole=self._whole,
            )
        self._checks_next_delta = self.options.check_weight_update_equal

    async def update(self, version: int) -> None:
        """Give every live engine the weights, as a timed phase of the step."""
        with self.watch("update_weights"):
            await self.push(self.pool.alive(), version)

    async def push(self, engines: list[Engine], version: int) -> None:
        """Give these idle engines the weights. An engine that fails is marked dead, and the others go on."""
        recipients = Recipients([engine for engine in engines if not engine.frozen])
        if not recipients.engines:
            return
        if adapter := self.pool.plan.adapter:
            await self._as_an_adapter(recipients, adapter)
        elif self.deltas:
            await self._as_a_delta(self.deltas, recipients, version)
        else:
            await self._whole(recipients, version)

        async def finish(engine: Engine) -> None:
            await engine.client.flush()  # the KV cache was computed with the old weights
            await engine.client.set_version(version)
            engine.version = version

        await self.pool.call_each(recipients.survivors(), finish)

    async def check(self, engines: list[Engine], version: int, as_loaded: bool) -> None:
        """Scramble the engines' weights, and check that an update restores all of them.

        With `as_loaded`, the engines have just loaded the trainer's checkpoint themselves, and so are an
        independent reference. Otherwise the reference is a first update.
        """
        engines = [engine for engine in engines if not engine.frozen]
        if not as_loaded:
            await self.push(engines, version)
        await _check_weights(engines, "snapshot")
        await _check_weights(engines, "reset_tensors")
        if self.deltas:
            self.deltas.forget(engines)
        await self.push(engines, version)
        await _check_weights(engines, "compare")

    async def _whole(self, recipients: Recipients, version: int) -> None:
        if self.options.update_weight_transport == "disk":
            await self._through_disk(recipients, version)
        else:
            await self._in_buckets(recipients)

    async def _as_a_delta(self, deltas: DeltaUpdates, recipients: Recipients, version: int) -> None:
        """Send what changed, and note its size. If asked to, compare the first delta with a whole update."""
        sent = await deltas.push(recipients, version)
        counts = self.watch.counts
        counts["perf/delta_bytes"] += sent.delta_bytes
        counts["perf/delta_ratio"] += sent.delta_ratio
        counts["perf/whole_updates"] += len(sent.whole)
        if self._checks_next_delta and sent.patched and sent.delta_bytes:
            self._checks_next_delta = False
            await _check_weights(sent.patched, "snapshot")
            deltas.forget(sent.patched)
            await deltas.push(Recipients(sent.patched), version)
            await _check_weights(sent.patched, "compare")

    async def _in_buckets(
        self, recipients: Recipients, buckets: list[list[TensorInfo]] | None = None
    ) -> None:
        """Send what the trainer gathers. `buckets` lists it, if it is not the whole model."""
        await self.ipc.update(recipients)
        await self.broadcast.update(recipients, self.buckets if buckets is None else buckets)

    async def _as_an_adapter(self, recipients: Recipients, adapter: LoraPlan) -> None:
        """Send a LoRA adapter. SGLang cannot receive one by broadcast, so remote engines get its bytes."""
        remote = [engine for engine in recipients.engines if engine.plan.transport != "ipc"]
        device_indices = self.ipc.device_indices(recipients.engines)
        portions = [None if index is None else Portion() for index in device_indices]
        if remote:
            portions[0] = Portion()
        await self.ranks.all(TrainerRank.choose_receivers, portions)
        handles = await self.ipc.stage(0, device_indices)
        copy = await self.ranks.one(0, TrainerRank.copy_staged, 0) if remote else None
        config = adapter.peft_config(engine_targets(adapter))

        async def load(engine: Engine) -> None:
            if engine in remote:
                await engine.client.load_adapter(config, [copy] * engine.ranks)
            else:
                await engine.client.load_adapter(config, self.ipc.of_engine(engine, handles))

        await self.pool.call_each(recipients.survivors(), load)
        await self.ranks.all(TrainerRank.unstage)

    async def _through_disk(self, recipients: Recipients, version: int) -> None:
        folder = self.folder / f"weight_v{version:06}"
        await self.ranks.all(TrainerRank.export, folder)
        if self.hooks.weights_written:
            self.hooks.weights_written(folder, recipients.urls())

        async def load(engine: Engine) -> None:
            await engine.client.update_from_disk(folder)
            # A stock server answers once its first rank has loaded. The next request waits for the others.
            await engine.client.flush()

        await self.pool.call_each(recipients.survivors(), load)
        if not self.options.update_weight_disk_keep_files:
            export_folder.remove(folder)


async def _check_weights(engines: list[Engine], action: WeightCheck) -> None:
    for engine in engines:
        try:
            await engine.client.check_weights(action)
        except (EngineRefused, EngineUnavailable) as error:
            raise SlimerlError(f"--check-weight-update-equal failed on {engine.name}: {error}") from None
