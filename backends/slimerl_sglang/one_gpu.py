"""Lets all ranks of an engine run on the first GPU, under --debug-single-gpu."""

import os
from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

GATHERER = "sglang.srt.distributed.device_communicators.triton_symm_mem_ag.MultimemAllGatherer._build"


def prepare_launcher() -> None:
    """Keep SGLang's launcher from looking up the NUMA node of each rank's GPU, since only one exists."""
    os.environ["SGLANG_NUMA_BIND_V2"] = "0"


def prepare_rank(rank: int) -> None:
    """Make this rank a host of its own to NCCL, which refuses two ranks of one host on one GPU."""
    os.environ["NCCL_HOSTID"] = f"{os.environ['NCCL_HOSTID']}-rank-{rank}"
    add_hook(GATHERER, _no_shared_buffer, HookType.REPLACE)


def _no_shared_buffer(gatherer: Any, logits: Any) -> None:
    """Leave the gathering of logits to NCCL. SGLang's own way needs a GPU for each rank."""
