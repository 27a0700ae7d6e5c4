"""The trainer as a loop sees it: it trains on each rollout, and may start before the rollout is whole."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from slimerl.algorithms.algorithm import Algorithm
from slimerl.config.options import Config
from slimerl.plan.plan import Plan
from slimerl.system.concurrency import cancel, watched
from slimerl.tracking.run_logger import RunLogger
from slimerl.trainer.head_start import HeadStart
from slimerl.trainer.meter import PassMeter
from slimerl.trainer.rollout_training import RolloutTraining, Wait
from slimerl.types.batch import PartWatcher, Progress, RolloutBatch
from slimerl.types.sample import Sample
from slimerl.types.trainer import Ranks, TrainerRank


@dataclass
class Trainer:
    """Drives the trainer's ranks from the driver."""

    config: Config
    plan: Plan
    algorithm: Algorithm
    ranks: Ranks
    progress: Progress
    logger: RunLogger

    _head_start: HeadStart | None = None

    @property
    def has_head_start(self) -> bool:
        return bool(self.plan.trainer and self.plan.trainer.head_start)

    async def start_during(
        self,
        generate: Callable[[int, PartWatcher], Awaitable[RolloutBatch]],
        rollout_id: int,
        lock: asyncio.Lock,
    ) -> RolloutBatch:
        """Generate a rollout, and accumulate the gradients of its groups while the slower ones still run.

        No weight changes before `train`. Each pass holds `lock`, so that it does not overlap the weight
        update of a restarted engine.
        """
        sizes = self.config.batch
        expected_samples = (sizes.rollout_batch_size or 1) * sizes.n_samples_per_prompt
        head_start = HeadStart(rollout_id, normalizer=expected_samples, meter=self._meter())
        self._head_start = head_start

        async def generate_and_close() -> RolloutBatch:
            whole = await generate(rollout_id, head_start.add)
            head_start.close()
            return whole

        async def accumulate() -> None:
            while groups := await head_start.next_groups():
                async with lock:
                    await self._training(groups, head_start).accumulate_early()

        accumulating = asyncio.ensure_future(accumulate())
        try:
            whole = await watched(generate_and_close(), asyncio.shield(accumulating))
            with self.logger.watch("train"):
                await accumulating
        finally:
            await cancel([accumulating])
        return whole

    async def train(
        self, batch: RolloutBatch, probes: Collection[Sample] = (), before_update: Wait | None = None
    ) -> None:
        """Train on a rollout, and add to its metrics.

        `probes` are checked against the trainer's weights, not trained. `before_update` is awaited once:
        before the first weight moves, or at the end if none does.
        """
        # A rollout that had no head start gets an empty one.
        head_start = self._head_start or HeadStart(batch.rollout_id, normalizer=1, meter=self._meter())
        self._head_start = None
        with self.logger.watch("train"):
            batch.metrics |= await self._training(batch, head_start).run(probes, before_update)
            if self._reference_is_due(batch.rollout_id):
                await self.ranks.all(TrainerRank.refresh_reference)

    def _reference_is_due(self, rollout_id: int) -> bool:
        interval = self.config.model.ref_update_interval
        if not (interval and self.plan.trainer and self.plan.trainer.reference):
            return False
        return (rollout_id + 1) % interval == 0

    def _training(self, batch: RolloutBatch, head_start: HeadStart) -> RolloutTraining:
        return RolloutTraining(
            config=self.config,
            plan=self.plan,
            algorithm=self.algorithm,
            ranks=self.ranks,
            progress=self.progress,
            logger=self.logger,
            batch=batch,
            head_start=head_start,
        )

    def _meter(self) -> PassMeter:
        assert self.plan.trainer
        return PassMeter(self.plan.model, len(self.plan.trainer.slots), trains_mtp=self.plan.trainer.mtp)
