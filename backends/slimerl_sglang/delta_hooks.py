"""Passes the driver's steps of a delta update to each rank's DeltaReceiver.

They come by /update_weights_from_tensor, under a load format of ours. SGLang's own custom loaders could
not refuse a delta: they return nothing, and an exception in one ends the scheduler.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from sglang.srt.distributed import get_tp_group
from sglang.srt.plugins.hook_registry import HookType

from slimerl.types.delta import DELTA_FORMAT
from slimerl_sglang.delta_receiver import DeltaReceiver
from slimerl_sglang.draft_updates import DRAFTS
from slimerl_sglang.hooks import add_hook

UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"

_receiver_of = functools.cache(DeltaReceiver)  # so a model that never gets a delta is left as it is


def register() -> None:
    add_hook(f"{UPDATER}.update_weights_from_tensor", _take_step, HookType.AROUND)


def _take_step(
    stock: Callable[..., tuple[bool, str]], updater: Any, named_tensors: Any, load_format: str | None = None
) -> tuple[bool, str]:
    """Run the step on this rank. Only one rank's answer reaches the driver, so it speaks for all."""
    if load_format != DELTA_FORMAT:
        return stock(updater, named_tensors, load_format)
    step, arguments = named_tensors
    model = updater.get_model()
    own_refusal = getattr(_receiver_of(model, DRAFTS.get(model)), step)(**arguments)
    group = get_tp_group().cpu_group
    refusals: list[str | None] = [None] * group.size()
    dist.all_gather_object(refusals, own_refusal, group)
    return True, next(filter(None, refusals), "")
