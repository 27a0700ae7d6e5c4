"""Corrects two things in a scheduler of SGLang 0.5.17 that runs one of several DP ranks.

All ranks start from one seed and sample in the same steps, so they would draw the same tokens for one prompt.
And the ranks begin each step together, but under --sleep-on-idle each sleeps on its own socket, for up to a
second. Each bucket of a weight update would wait that long.
"""

from typing import Any

import numpy as np
import torch
from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

# It is called once, just before the event loop.
STARTED = "sglang.srt.managers.scheduler.Scheduler.get_init_info"
SLEEP = "sglang.srt.managers.scheduler_components.idle_sleeper.IdleSleeper.maybe_sleep"
SLEEP_MILLISECONDS = 20


def register() -> None:
    add_hook(STARTED, _seed_by_dp_rank, HookType.BEFORE)
    add_hook(SLEEP, _sleep_briefly, HookType.REPLACE)


def _seed_by_dp_rank(scheduler: Any) -> None:
    """Give each DP rank its own seed. The TP ranks within it share that seed, and so still agree."""
    seeds = np.random.SeedSequence([scheduler.random_seed, scheduler.ps.attn_dp_rank])
    torch.manual_seed(seeds.generate_state(1).item())


def _sleep_briefly(sleeper: Any) -> None:
    sleeper.poller.poll(SLEEP_MILLISECONDS)
