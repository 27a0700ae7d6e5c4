"""Corrects the tensors of SGLang 0.5.17 that no weight update reaches.

SGLang copies some routers' bf16 weights to fp32 at their first use, and routes by that copy ever after.
And an engine in FP8 holds its cache's scales as weights, which a release of memory discards.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook

# The routers that keep such a copy, by SGLang's file for the model. Their families declare the quirk
# engine_has_stale_routers, so that the Plan can warn of engines that lack these hooks.
GATES = {"glm4_moe": "Glm4MoeGate", "glm4_moe_lite": "Glm4MoeLiteGate"}
CACHE_SCALES = "sglang.srt.layers.quantization.kv_cache.BaseKVCacheMethod.process_weights_after_loading"


def follow_updates(model_file: str) -> None:
    """Register the hooks, before the engine builds its model."""
    if gate := GATES.get(model_file):
        add_hook(f"sglang.srt.models.{model_file}.{gate}.forward", _drop_copy, HookType.AFTER)
    add_hook(CACHE_SCALES, _keep_scales, HookType.AFTER)


def _drop_copy(logits: Any, gate: Any, *args: Any, **kwargs: Any) -> None:
    """Drop the router's copy, so that each pass makes it anew, in a CUDA graph too."""
    gate._weight_fp32 = None


def _keep_scales(result: None, method: Any, layer: Any) -> None:
    """Turn the cache's scales into buffers, which SGLang keeps when it releases memory."""
    for name in ("k_scale", "v_scale"):
        scale = getattr(layer, name)
        delattr(layer, name)
        layer.register_buffer(name, scale)
