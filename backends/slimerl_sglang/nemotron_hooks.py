"""Corrects three faults of SGLang 0.5.17's Nemotron-H.

It skips the embedding under the name that transformers saves it by, and runs with a random one. Its routers
are not told their layer, so recording a route would crash. And Triton's experts write their output over
their input, which the shared expert may still be reading on another stream.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

FILE = "sglang.srt.models.nemotron_h"


def register() -> None:
    """Register the hooks, before the engine builds its model."""
    add_hook(f"{FILE}.NemotronHForCausalLM.__init__", _know_embedding, HookType.AFTER)
    add_hook(f"{FILE}.NemotronHMoE.__init__", _correct_experts, HookType.AFTER)


def _know_embedding(result: None, model: Any, *args: Any, **kwargs: Any) -> None:
    model.remap_substr = model.remap_substr | {".embedding.": ".embed_tokens."}


def _correct_experts(result: None, block: Any, *args: Any, **kwargs: Any) -> None:
    block.topk.layer_id = block.experts.layer_id
    block.experts.moe_runner_config.inplace = False
