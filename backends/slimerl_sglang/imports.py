"""Imports SGLang for a server, without the optional packages that the server would never call."""

import functools
import os
import sys

from slimerl_sglang.cpu_plugin import activate
from slimerl_sglang.release import PINNED

# SGLang and transformers import each of these if it is installed. Together they take seconds.
UNUSED = ("megatron",)
UNUSED_WHEN_PINNED = ("sklearn",)
UNUSED_ON_A_CPU = ("flashinfer", "torchao")


def hide_unused_packages() -> None:
    """Make those packages look as if they were not installed, in this process."""
    unused = [*UNUSED]
    if PINNED:
        unused += UNUSED_WHEN_PINNED
    if PINNED and activate():
        unused += UNUSED_ON_A_CPU
    for name in unused:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


@functools.cache
def import_sglang() -> None:
    """Do the part of a start that is the same for every model. Call it before importing from SGLang."""
    on_a_cpu = activate() is not None
    if on_a_cpu and PINNED:
        os.environ["TRITON_INTERPRET"] = "1"  # for speculation's kernels; Triton reads it as it is imported
    hide_unused_packages()
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if on_a_cpu:
        from slimerl_sglang.cpu_adapter import adapt

        adapt()
