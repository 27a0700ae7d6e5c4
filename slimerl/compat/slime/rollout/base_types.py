from collections.abc import Callable
from typing import Any

from slimerl.compat.rollout_function import RolloutFnEvalOutput, RolloutFnTrainOutput

__all__ = ["RolloutFnEvalOutput", "RolloutFnTrainOutput", "call_rollout_fn"]


def call_rollout_fn(
    fn: Callable[..., Any], *args: Any, evaluation: bool, **keywords: Any
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    """A bare list or dict that the function returns gets its wrapper."""
    output = fn(*args, evaluation=evaluation, **keywords)
    if isinstance(output, RolloutFnTrainOutput | RolloutFnEvalOutput):
        return output
    return RolloutFnEvalOutput(output) if evaluation else RolloutFnTrainOutput(output)
