"""Generate, train, update the engines, and again: every token is sampled by the weights that train on it."""

from slimerl.loops.job import Job


async def train(job: Job) -> None:
    await job.begin()
    for rollout_id in job.rollout_ids:
        rollout = await job.generate(rollout_id)
        async with job.turns.training():
            await job.train(rollout)
            await job.save_if_due()
            await job.update_weights()
        await job.finish_step(rollout)
    await job.end()
