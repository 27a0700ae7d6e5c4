"""slime carries the teacher's reply in the reward. --use-opd needs neither function."""

from typing import Any

from slimerl.engine.teacher import teacher_log_probs, teacher_request
from slimerl.types.sample import Sample

from ..utils.http_utils import post


async def reward_func(args: Any, sample: Sample, **unused: Any) -> Any:
    return await post(args.rm_url, teacher_request(sample))


def post_process_rewards(args: Any, samples: list[Sample], **unused: Any) -> tuple[list[float], list[float]]:
    for sample in samples:
        sample.teacher_log_probs = teacher_log_probs(sample, sample.get_reward_value(args))
    return [0.0] * len(samples), [0.0] * len(samples)
