"""Saves checkpoints and exports."""

import asyncio
import logging
import random
from pathlib import Path
from typing import Any

from slimerl.cluster.actor_group import ActorGroup
from slimerl.concurrency import cancel, in_thread
from slimerl.config.options import CheckpointOptions
from slimerl.data import checkpoints
from slimerl.data.ledger import Ledger
from slimerl.errors import SlimerlError
from slimerl.loops.start import Start

log = logging.getLogger("slimerl")


class Saver:
    def __init__(self, options: CheckpointOptions, trainer: ActorGroup, ledger: Ledger, start: Start) -> None:
        self.options, self.trainer, self.ledger, self.run_id = options, trainer, ledger, start.run_id
        # A reference or a teacher is read again at each resume.
        self._spared = {start.weights[role].resolve() for role in start.weights.keys() - start.resumed}
        self._writing: asyncio.Task[None] | None = None
        self._committing: asyncio.Task[None] | None = None

    async def save(self, rollout_id: int, steps: int) -> None:
        if self.options.save:
            await self.finish()
            state = self.ledger.state(rollout_id) | {"random": _random_state()}
            try:
                folder = checkpoints.begin(Path(self.options.save).resolve(), rollout_id)
            except OSError as error:
                raise SlimerlError(f"cannot save to {self.options.save}: {error}") from None
            await self.trainer.all("save", folder)
            self._writing = asyncio.create_task(
                self._commit(checkpoints.Checkpoint(folder, rollout_id, steps, self.run_id), state)
            )
            if not self.options.async_save:
                await self.finish()
        await self.export(rollout_id)

    async def export(self, rollout_id: int) -> None:
        if self.options.save_hf:
            folder = Path(self.options.save_hf.replace("{rollout_id}", str(rollout_id))).resolve()
            await self.trainer.all("export", folder)
            log.info(f"exported {folder}")

    async def finish(self, wait: bool = True) -> None:
        """Raises if the save in the background failed."""
        if self._writing and (wait or self._writing.done()):
            await asyncio.shield(self._writing)
            self._writing = None

    async def close(self) -> None:
        """Gives up a save that the ranks are still writing. A commit cannot be stopped, and may be deleting
        the older checkpoint, so a restart must not look at the folder before it has ended."""
        await cancel([self._writing] if self._writing else [])
        if self._committing:
            seconds = self.trainer.faults.trainer_timeout
            if not (await asyncio.wait([self._committing], timeout=seconds))[0]:
                raise SlimerlError(f"a save did not end within --trainer-timeout {seconds:g} s")

    async def _commit(self, checkpoint: checkpoints.Checkpoint, state: dict[str, Any]) -> None:
        seconds, keep = self.trainer.faults.trainer_timeout, self.options.keep_last_checkpoints
        try:
            async with asyncio.timeout(seconds):
                while not all(await self.trainer.all("finish_save", False)):
                    await asyncio.sleep(0.1)
                commit = in_thread(checkpoints.commit, checkpoint, state, keep, self._spared)
                self._committing = asyncio.create_task(commit)
                await asyncio.shield(self._committing)
        except OSError as error:  # a TimeoutError is one too
            self._committing = None
            cause = str(error) or f"not done within --trainer-timeout {seconds:g} s"
            raise SlimerlError(f"cannot save {checkpoint.folder}: {cause}") from None
        log.info(f"saved {checkpoint.folder.with_suffix('')}")


def restore(checkpoint: checkpoints.Checkpoint, ledger: Ledger) -> None:
    import numpy as np
    import torch

    state = checkpoint.data_state()
    ledger.restore(checkpoint.rollout_id, state)
    random.setstate(state["random"]["python"])
    np.random.set_state(state["random"]["numpy"])
    torch.set_rng_state(state["random"]["torch"])


def _random_state() -> dict[str, Any]:
    """Of the driver, where plug-ins run. The ranks seed themselves from each step's number."""
    import numpy as np
    import torch

    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
    }
