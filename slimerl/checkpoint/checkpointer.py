"""Saves checkpoints and exports when they are due, and restores the driver's part of a checkpoint."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from slimerl.checkpoint import folders
from slimerl.checkpoint.exports import Exports
from slimerl.checkpoint.frozen import FrozenWeights
from slimerl.checkpoint.origin import Origin
from slimerl.checkpoint.source import ModelSource
from slimerl.config.options import Config
from slimerl.data.pending import PendingGroups
from slimerl.system.concurrency import cancel, in_thread
from slimerl.system.export_folder import is_whole
from slimerl.tracking.stopwatch import Stopwatch
from slimerl.types.batch import Progress
from slimerl.types.errors import SlimerlError, WorkerDied, log
from slimerl.types.trainer import Ranks, TrainerRank


@dataclass
class Checkpointer:
    """Has the ranks write a checkpoint or an export, and commits a checkpoint once all of them are done."""

    config: Config
    ranks: Ranks
    pending: PendingGroups
    progress: Progress
    watch: Stopwatch
    run_id: str
    spared: set[Path]  # checkpoints that a resume would read again, as a reference or a teacher
    lora: dict[str, Any] | None = None
    frozen: dict[str, FrozenWeights] = field(default_factory=dict)
    origin: Origin | None = None
    source: ModelSource | None = None
    resumed: folders.Checkpoint | None = None

    def __post_init__(self) -> None:
        self.options = self.config.checkpoint
        self.saved = self.progress.trained
        self._exports = Exports(self.ranks, self.config.faults.trainer_timeout)
        self._last_begun: Path | None = None  # the last checkpoint that this attempt began to write
        self._writing: asyncio.Task[None] | None = None
        self._committing: asyncio.Task[None] | None = None

    @property
    def folder(self) -> Path | None:
        """The place under --save for a checkpoint of the current weights."""
        if not self.options.save:
            return None
        return Path(self.options.save).resolve() / f"iter_{self.progress.trained - 1:07}"

    @property
    def export_folder(self) -> Path | None:
        """The place under --save-hf for an export of the current weights."""
        if not self.options.save_hf:
            return None
        rollout_id = max(self.progress.trained - 1, 0)
        return Path(self.options.save_hf.replace("{rollout_id}", str(rollout_id))).resolve()

    @property
    def lacks_export(self) -> bool:
        """Whether the run was resumed, and its checkpoint's export is missing or was cut short."""
        folder = self.export_folder
        return bool(self.resumed and folder and not is_whole(folder))

    async def save_if_due(self) -> None:
        await self._finish_checkpoint(wait=False)
        # A failed export ends the run, but only after a checkpoint of what has been trained since.
        if self.progress.due(self.options.save_interval) or self._exports.has_failed:
            await self.save()

    async def save(self) -> None:
        """Write a checkpoint under --save, and an export under --save-hf."""
        with self.watch("save_model"):
            if self.folder:
                await self._write_once(self.folder)
            await self.export()
        self.saved = self.progress.trained

    async def save_checkpoint(self) -> Path:
        """Write a checkpoint of the current weights unless there is one, and return it once it is whole."""
        assert self.folder
        await self._write_once(self.folder)
        await self._finish_checkpoint()
        return self.folder

    async def export(self) -> None:
        """Export under --save-hf. Under --async-save, return once the weights may change."""
        if not self.export_folder:
            return
        write = self._exports.start if self.options.async_save else self._exports.write
        async with self._sparing_the_checkpoint():
            await write(self.export_folder)

    async def export_to(self, folder: Path) -> None:
        """Write the current weights in Hugging Face format, and return once the folder is whole."""
        async with self._sparing_the_checkpoint():
            await self._exports.write(folder)

    async def finish(self) -> None:
        """Wait for what is being written in the background, and raise if that fails."""
        await self._finish_checkpoint()
        await self._exports.finish()

    async def close(self) -> None:
        """Give up a save that the ranks are still writing, but wait for one that is being committed.

        A commit cannot be stopped, and may be deleting an older checkpoint. So a restart must not look at
        the folder before the commit has ended.
        """
        await self._exports.close()
        await cancel([self._writing] if self._writing else [])
        if self._committing:
            seconds = self.config.faults.trainer_timeout
            done, _ = await asyncio.wait([self._committing], timeout=seconds)
            if not done:
                raise SlimerlError(f"a save did not end within --trainer-timeout {seconds:g} s")

    @contextlib.asynccontextmanager
    async def _sparing_the_checkpoint(self) -> AsyncIterator[None]:
        """If an export fails, let the checkpoint in the background end before the run does."""
        try:
            yield
        except SlimerlError as error:
            if not isinstance(error, WorkerDied):
                await self._finish_checkpoint()
            raise

    async def _finish_checkpoint(self, wait: bool = True) -> None:
        """Raise if the checkpoint in the background has failed. With `wait`, first wait for it to end."""
        if self._writing and (wait or self._writing.done()):
            await asyncio.shield(self._writing)
            self._writing = None

    async def _write_once(self, folder: Path) -> None:
        """Start to write that checkpoint, unless this run has done so or has resumed from it."""
        was_resumed = self.resumed is not None and self.resumed.folder.resolve() == folder.resolve()
        if was_resumed or folder == self._last_begun:
            return
        await self._finish_checkpoint()
        await self._write(folder.parent, self.progress.trained - 1)
        self._last_begun = folder

    async def _write(self, root: Path, rollout_id: int) -> None:
        state = self.pending.state(rollout_id) | {"random": _random_state()}
        try:
            folder = folders.begin(root, rollout_id)
        except OSError as error:
            raise SlimerlError(f"cannot save to {self.options.save}: {error}") from None
        await self.ranks.all(TrainerRank.save, folder)
        checkpoint = folders.Checkpoint(
            folder=folder,
            rollout_id=rollout_id,
            steps=self.progress.steps,
            run_id=self.run_id,
            lora=self.lora,
            frozen=self.frozen,
            origin=self.origin,
            source=self.source,
            groups=folders.groups_after(
                rollout_id + 1, self.config.batch.rollout_batch_size or 0, self.resumed
            ),
            lr_decay_style=self.config.optimizer.lr_decay_style,
        )
        self._writing = asyncio.create_task(self._commit(checkpoint, state))
        if not self.options.async_save:
            await self._finish_checkpoint()

    async def _commit(self, checkpoint: folders.Checkpoint, state: dict[str, Any]) -> None:
        """Wait until every rank has written its files, and then make the checkpoint visible."""
        seconds = self.config.faults.trainer_timeout
        keep = self.options.latest_kept
        retain_interval = self.options.save_retain_interval
        try:
            async with asyncio.timeout(seconds):
                while not all(await self.ranks.all(TrainerRank.finish_save, False)):
                    await asyncio.sleep(0.1)
                commit = in_thread(folders.commit, checkpoint, state, keep, self.spared, retain_interval)
                self._committing = asyncio.create_task(commit)
                await asyncio.shield(self._committing)
        except OSError as error:  # this includes TimeoutError
            self._committing = None
            cause = str(error) or f"not done within --trainer-timeout {seconds:g} s"
            raise SlimerlError(f"cannot save {checkpoint.folder}: {cause}") from None
        log.info(f"saved {checkpoint.folder.with_suffix('')}")


def restore(checkpoint: folders.Checkpoint, pending: PendingGroups) -> None:
    """Restore the data position, the pending groups and the driver's random state."""
    import torch

    state = checkpoint.data_state()
    pending.restore(checkpoint.rollout_id, state)
    random.setstate(state["random"]["python"])
    np.random.set_state(state["random"]["numpy"])
    torch.set_rng_state(state["random"]["torch"])


def _random_state() -> dict[str, Any]:
    """Return the driver's random state, which plug-ins use. The ranks seed themselves at each step."""
    import torch

    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
    }
