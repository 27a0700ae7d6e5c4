"""The rewards that `args` names, for plug-ins that score samples themselves."""

import copy
from typing import Any

from slimerl.concurrency import in_thread, together
from slimerl.config.options import RewardOptions
from slimerl.data.sample import Sample
from slimerl.plugins import load_function, settle
from slimerl.rewards.builtin import GRADERS, grade
from slimerl.rewards.scorer import Scorer
from slimerl.rollout.manager import running_manager
from slimerl.rollout.threads import on_loop

from .math_utils import extract_answer, grade_answer_verl

__all__ = ["async_rm", "batched_async_rm", "extract_answer", "grade_answer_verl"]


async def async_rm(args: Any, sample: Sample, **keywords: Any) -> Any:
    """`args` may be an edited copy, such as one with no custom_rm_path, to reach a built-in reward."""
    manager = running_manager()
    if path := sample.custom_rm_path or args.custom_rm_path:
        if (
            manager
            and not keywords
            and path == (sample.custom_rm_path or manager.config.reward.custom_rm_path)
        ):
            return await on_loop(manager.loop, manager.scorer.reward(sample))
        return await settle(load_function(path)(args, sample, **keywords))

    named = copy.copy(sample)
    named.metadata = {"rm_type": args.rm_type} | sample.metadata
    if manager:
        return await on_loop(manager.loop, manager.scorer.reward(named, builtin_only=True))
    if str(kind := named.metadata["rm_type"]).removeprefix("boxed_") in GRADERS:
        return grade(kind, sample.response, sample.label, sample.metadata)
    scorer = Scorer(RewardOptions(rm_url=args.rm_url, reward_timeout=args.reward_timeout), args)
    try:
        return await scorer.reward(named)
    finally:
        await scorer.close()


async def batched_async_rm(args: Any, samples: list[Sample], **keywords: Any) -> list[Any]:
    """A --custom-rm-path gets the whole list."""
    if args.custom_rm_path:
        return await settle(await in_thread(load_function(args.custom_rm_path), args, samples, **keywords))
    return await together(async_rm(args, sample, **keywords) for sample in samples)
