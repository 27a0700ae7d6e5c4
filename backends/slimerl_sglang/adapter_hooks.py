"""Lets SGLang 0.5.17 unload an adapter whose requests were aborted.

Before an unload, SGLang waits until its count of the adapter's requests is zero. It never counts down for a
request that is aborted in the queue or refused, so the next weight update would wait for ever.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from unittest import mock

from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

UNLOAD = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin._unload_lora_adapter_locked"


def register() -> None:
    add_hook(UNLOAD, _unload_when_unused, HookType.AROUND)


async def _unload_when_unused(unload: Callable[..., Awaitable[Any]], manager: Any, request: Any) -> Any:
    """Unload the adapter once no open request uses it."""

    async def wait_until_unused(adapter_id: str) -> None:
        while any(state.obj.lora_id == adapter_id for state in manager.rid_to_state.values()):
            await asyncio.sleep(0.01)

    with mock.patch.object(manager.lora_registry, "wait_for_unload", wait_until_unused):
        return await unload(manager, request)
