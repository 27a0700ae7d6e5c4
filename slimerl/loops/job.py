"""What the loops do, each as one call. A role that the Plan lacks has nothing to do in it."""

import asyncio
import time
from dataclasses import dataclass
from typing import NoReturn

from slimerl.cluster.actor_group import ActorGroup
from slimerl.cluster.placement import Placement
from slimerl.concurrency import cancel
from slimerl.errors import Terminated
from slimerl.loops.inputs import Inputs
from slimerl.loops.journal import Journal
from slimerl.loops.saving import Saver
from slimerl.loops.stopwatch import Stopwatch
from slimerl.loops.turns import Turns
from slimerl.loops.update import Update
from slimerl.rollout.collector import Rollout
from slimerl.rollout.manager import RolloutManager


@dataclass
class Job:
    inputs: Inputs
    placement: Placement
    manager: RolloutManager
    trainer: ActorGroup | None
    saver: Saver | None
    turns: Turns
    journal: Journal
    watch: Stopwatch
    trained: int  # rollouts, which is also the weights' version
    steps: int
    saved: int  # rollouts in the last checkpoint

    @property
    def rollout_ids(self) -> range:
        return range(self.trained, self.inputs.num_rollout)

    @property
    def staleness(self) -> int:
        return self.inputs.plan.generation.staleness if self.inputs.plan.generation else 0

    async def begin(self) -> None:
        if self.trained == 0 and not self.inputs.config.evaluation.skip_eval_before_train:
            await self._evaluate()
        if self.saver and not self.rollout_ids:  # nothing to train, but maybe a checkpoint to convert
            async with self.turns.training():
                await self.saver.export(max(self.trained - 1, 0))
                await self.turns.publish(self.trained)
        if self.trained and not self.rollout_ids:
            await self._evaluate()
        self.watch.lap()

    async def generate(self, rollout_id: int) -> Rollout:
        start = time.perf_counter()
        rollout = await self.manager.generate(rollout_id)
        self.journal.rollout(rollout_id, rollout, time.perf_counter() - start)
        return rollout

    async def train(self, rollout: Rollout) -> None:
        inputs = self.inputs
        if self.trainer:
            with self.watch("train"):
                update = Update(
                    inputs.config,
                    inputs.plan,
                    inputs.args,
                    self.trainer,
                    self.journal.step,
                    self.trained,
                    self.steps,
                )
                steps, metrics = await update.run(rollout.samples, self.turns.probes())
                every = inputs.config.model.ref_update_interval
                if (
                    every
                    and (self.trained + 1) % every == 0
                    and inputs.plan.trainer
                    and inputs.plan.trainer.reference
                ):
                    await self.trainer.all("refresh_reference")
            rollout.metrics |= metrics
            self.steps += steps
        self.manager.ledger.settle(self.trained)
        self.trained += 1

    async def save_if_due(self) -> None:
        if self.saver:
            await self.saver.finish(wait=False)
            if self._due(self.inputs.config.checkpoint.save_interval):
                await self._save()

    async def update_weights(self) -> None:
        await self.turns.publish(self.trained)

    async def finish_step(self, rollout: Rollout) -> None:
        """Logs the step, and evaluates if that is due."""
        metrics = rollout.metrics | await self.placement.host_memory()
        self.journal.finish(self.trained - 1, metrics | self.watch.lap())
        if self._due(self.inputs.config.evaluation.eval_interval):
            with self.watch("eval"):
                await self._evaluate()

    async def end(self) -> None:
        if self.saver:
            await self.saver.finish()

    async def stop_on(self, request: asyncio.Event, loop: asyncio.Future[None]) -> NoReturn:
        """Lets a trainer's turn finish, ends the loop, and saves."""
        await request.wait()
        async with self.turns.lock:
            await cancel([loop])
            if self.saver and self.saved < self.trained:
                await self.turns.give_to_trainer()
                await self._save()
            await self.end()
        raise Terminated(f"stopped by SIGTERM after {self.trained} rollouts")

    async def _save(self) -> None:
        assert self.saver
        with self.watch("save_model"):
            await self.saver.save(self.trained - 1, self.steps)
        self.saved = self.trained

    async def _evaluate(self) -> None:
        if self.manager.evaluates:
            self.journal.evaluation(self.trained, *await self.manager.evaluate(self.trained))

    def _due(self, interval: int | None) -> bool:
        return self.trained == self.inputs.num_rollout or bool(interval and self.trained % interval == 0)
