"""Makes the routers of GLM's mixtures of experts follow weight updates.

SGLang 0.5.17 copies a router's bf16 weight to fp32 at its first use, and routes by that copy ever after.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

GATES = {"glm4_moe": "Glm4MoeGate", "glm4_moe_lite": "Glm4MoeLiteGate"}  # by SGLang's file for the model


def follow_updates(model_file: str) -> None:
    if gate := GATES.get(model_file):
        HookRegistry.register(f"sglang.srt.models.{model_file}.{gate}.forward", _drop_copy, HookType.AFTER)
        HookRegistry.apply_hooks()


def _drop_copy(logits: Any, gate: Any, *args: Any, **kwargs: Any) -> None:
    """So each pass makes it anew, as does a CUDA graph of that pass."""
    gate._weight_fp32 = None
