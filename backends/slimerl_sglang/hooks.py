"""Wraps a function of SGLang's in one of our hooks."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


@functools.cache  # so no hook is added twice
def add_hook(target: str, hook: Callable[..., Any], kind: HookType) -> None:
    """Wrap the function at this dotted path, with any hooks that it already has. Raise if it is not there.

    SGLang's own `register` drops a second hook on a function, be it ours or that of a user's plug-in, and
    only logs a hook that it cannot apply. Without one of ours, an engine may answer from stale weights.
    """
    HookRegistry._apply_target(target, [(kind, hook, None)])
