"""Makes SGLang 0.5.17 capture 20 sizes of prefill graph in place of 58, each of which delays a start.

A small prefill is limited by reading the weights, so its padding is free. A rollout's prompts fill the
largest size, and only the last chunk of them is padded.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

GENERATE_SIZES = "sglang.srt.server_args.ServerArgs._generate_prefill_cuda_graph_batch_sizes"
# SGLang pads to at most twice the tokens. So the size 2 serves a prompt that is cached but for one token.
SMALL_SIZES = (2, 4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536)
LARGE_STEP = 1024


def register() -> None:
    add_hook(GENERATE_SIZES, _sizes, HookType.REPLACE)


def _sizes(settings: Any, largest: int) -> list[int]:
    sizes = [*SMALL_SIZES, *range(2 * LARGE_STEP, largest + 1, LARGE_STEP)]
    return [size for size in sizes if size <= largest]
