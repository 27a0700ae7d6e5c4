"""Gives finished samples their rewards and, in distillation, the teacher's log-probs."""

import inspect

from slimerl.rewards.scorer import RewardKey
from slimerl.rollout.context import Context
from slimerl.system.concurrency import together
from slimerl.types.sample import Sample, Status


async def score(context: Context, samples: list[Sample]) -> None:
    """Of one group under --group-rm, or else of one trajectory's pieces."""
    if context.eval_set:
        await _reward_once(context, samples)
        return
    work = list(map(context.teacher.score, samples)) if context.teacher else []
    if context.config.algorithm.pure_distillation:
        for sample in samples:
            sample.reward = 0.0
    else:
        work.append(_reward_once(context, samples))
    await (work[0] if len(work) == 1 else together(work))


async def _reward_once(context: Context, samples: list[Sample]) -> None:
    """An agent's episode is scored on its last piece, which holds its last reply."""
    last = {sample.rollout_id: sample for sample in samples if sample.episode}
    await _reward(
        context, [s for s in samples if not s.episode or s is last[s.rollout_id]], context.reward_key
    )
    for sample in (sample for sample in samples if sample.episode):
        sample.reward = last[sample.rollout_id].reward


async def _reward(context: Context, samples: list[Sample], key: str | None) -> None:
    options, hooks = context.config.reward, context.hooks
    if not (samples := [sample for sample in samples if sample.status is not Status.FAILED]):
        return
    if context.config.algorithm.use_opd and not (options.rm_type or options.custom_rm_path):
        for sample in samples:  # distillation needs no reward
            if sample.reward is None and not sample.custom_rm_path and "rm_type" not in sample.metadata:
                sample.reward = 0.0
    # If a plug-in reads the rewards, a dict may have any keys.
    wanted = (
        None
        if hooks.final_rewards or hooks.rollout or hooks.evaluate
        else RewardKey(samples[0].reward_key or key)
    )
    path = len(samples) > 1 and not options.group_rm and (samples[0].custom_rm_path or options.custom_rm_path)
    # A reward gets all pieces of a trajectory at once, unless it asks for a `sample`.
    if path and list(inspect.signature(hooks.load(path)).parameters)[1:2] != ["sample"]:
        await context.scorer.score([sample for sample in samples if sample.reward is None], True, wanted)
    else:
        await context.scorer.score(samples, key=wanted)
