"""Makes an engine's answer to an update from disk speak for all of its ranks.

SGLang 0.5.17 answers as soon as its first rank has loaded, and drops the other ranks' failures.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


def register() -> None:
    add_hook(f"{UPDATER}.update_weights_from_disk", _answer_for_all, HookType.AROUND)


def _answer_for_all(update: Callable[[Any, Any], Any], updater: Any, request: Any) -> Any:
    """Wait until every rank has loaded, and return the first failure if there is one."""
    own_reply = update(updater, request)
    group = updater.tp_cpu_group
    replies: list[Any] = [None] * group.size()
    dist.all_gather_object(replies, own_reply, group)
    return next((reply for reply in replies if not reply.success), own_reply)
