"""Spares SGLang 0.5.17's scheduler most of its work on a request whose prompt was cached already.

After a prefill, the scheduler enters each prompt in its radix tree, at the cost of several kernel launches,
while the GPU has nothing to do. The samples of a group find all of their prompt there but the last token.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.radix_cache import RadixCache
from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

CACHE_PROMPT = "sglang.srt.mem_cache.radix_cache.RadixCache.cache_unfinished_req"


def register() -> None:
    add_hook(CACHE_PROMPT, _cache_unless_cached, HookType.AROUND)


def _cache_unless_cached(
    cache_prompt: Callable[..., None], tree: RadixCache, request: Any, chunked: bool = False
) -> None:
    """Enter the prompt in the tree, unless only its last token was computed.

    A skipped request owns that token's keys until it ends, as it owns the keys of the tokens it decodes.
    """
    computed_tokens = request.extend_range.end - request.cache_protected_len
    if chunked or computed_tokens > 1 or type(tree) is not RadixCache:
        cache_prompt(tree, request, chunked=chunked)
