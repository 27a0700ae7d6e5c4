"""Hands the multi-token prediction layer's tensors of each weight update to SGLang's EAGLE draft.

SGLang gives a broadcast to the policy's model alone, and gives an update by IPC to both models whole. But
every way ends in the policy's `load_weights`, so the tensors are divided there. The draft shares the policy's
embedding and head, and its loader writes in place, so its CUDA graphs stay valid.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sglang.srt.plugins.hook_registry import HookType
from torch import Tensor, nn

from slimerl.config.hub import read_architecture
from slimerl_sglang.hooks import add_hook

DRAFT_START = "sglang.srt.managers.scheduler.Scheduler.maybe_init_draft_worker"
DRAFTS: dict[nn.Module, nn.Module] = {}  # by the policy's model


def register() -> None:
    """Register the hook, before the scheduler builds its workers."""
    add_hook(DRAFT_START, _connect_workers, HookType.AFTER)


def _connect_workers(result: None, scheduler: Any) -> None:
    layer = read_architecture(Path(scheduler.server_args.model_path)).mtp
    assert layer
    draft = scheduler.draft_worker.draft_worker.draft_runner.model
    connect(scheduler.tp_worker.model_runner.model, draft, layer.prefix)


def connect(policy: Any, draft: Any, prefix: str) -> None:
    """Make the policy's model pass the tensors under `prefix` on to the draft's."""
    load_policy = policy.load_weights

    def load_weights(weights: Iterable[tuple[str, Tensor]]) -> None:
        weights = list(weights)
        if of_policy := [(name, tensor) for name, tensor in weights if not name.startswith(prefix)]:
            load_policy(of_policy)
        if of_draft := [(name, tensor) for name, tensor in weights if name.startswith(prefix)]:
            draft.load_weights(of_draft)

    policy.load_weights = load_weights
    DRAFTS[policy] = draft
