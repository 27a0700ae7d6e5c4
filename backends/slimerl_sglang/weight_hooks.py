"""Hooks for the tensors of SGLang 0.5.17 that no weight update reaches.

It copies a GLM router's bf16 weight to fp32 at its first use, and routes by that copy ever after. And an
engine in FP8 holds its cache's scales as weights, which a release of memory discards.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

GATES = {"glm4_moe": "Glm4MoeGate", "glm4_moe_lite": "Glm4MoeLiteGate"}  # by SGLang's file for the model
CACHE_SCALES = "sglang.srt.layers.quantization.kv_cache.BaseKVCacheMethod.process_weights_after_loading"


def follow_updates(model_file: str) -> None:
    if gate := GATES.get(model_file):
        HookRegistry.register(f"sglang.srt.models.{model_file}.{gate}.forward", _drop_copy, HookType.AFTER)
    HookRegistry.register(CACHE_SCALES, _keep_scales, HookType.AFTER)
    HookRegistry.apply_hooks()


def _drop_copy(logits: Any, gate: Any, *args: Any, **kwargs: Any) -> None:
    """So each pass makes it anew, as does a CUDA graph of that pass."""
    gate._weight_fp32 = None


def _keep_scales(result: None, method: Any, layer: Any) -> None:
    """As buffers, which SGLang saves at a release."""
    for name in ("k_scale", "v_scale"):
        scale = getattr(layer, name)
        delattr(layer, name)
        layer.register_buffer(name, scale)
