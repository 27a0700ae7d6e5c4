"""Generation runs ahead of training.

Rollout n may start once the engines have the weights of n - staleness updates, and rollouts are trained in
order. So no token is ever older than the bound, and none has to be thrown away for its age.
"""

import asyncio

from slimerl.concurrency import cancel
from slimerl.loops.job import Job
from slimerl.rollout.collector import Rollout


async def train(job: Job) -> None:
    await job.begin()
    ahead: dict[int, asyncio.Task[Rollout]] = {}

    def generate_ahead() -> None:
        for rollout_id in job.rollout_ids[: job.staleness + 1]:
            if rollout_id not in ahead:
                ahead[rollout_id] = asyncio.create_task(job.generate(rollout_id))

    try:
        generate_ahead()
        for rollout_id in job.rollout_ids:
            with job.watch("train_wait"):
                rollout = await ahead.pop(rollout_id)
            async with job.turns.training():
                await job.train(rollout)
                await job.save_if_due()
                await job.update_weights()  # requests in flight go on with the new weights
            generate_ahead()
            await job.finish_step(rollout)
        await job.end()
    finally:
        await cancel(ahead.values())
