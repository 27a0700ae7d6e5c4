"""Hooks that make weight updates of SGLang 0.5.17 complete and quick.

It copies a GLM router's bf16 weight to fp32 at its first use, and routes by that copy ever after. An engine
in FP8 holds its cache's scales as weights, which a release of memory discards. And an adapter that arrives
on the GPU would go to the host tensor by tensor, be joined and pinned there, and come back.
"""

from typing import Any

import torch
from sglang.srt.layers.utils import get_layer_id
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

GATES = {"glm4_moe": "Glm4MoeGate", "glm4_moe_lite": "Glm4MoeLiteGate"}  # by SGLang's file for the model
CACHE_SCALES = "sglang.srt.layers.quantization.kv_cache.BaseKVCacheMethod.process_weights_after_loading"
TAKE_ADAPTER = "sglang.srt.lora.lora.LoRAAdapter.initialize_weights_from_tensors"


def follow_updates(model_file: str) -> None:
    if gate := GATES.get(model_file):
        HookRegistry.register(f"sglang.srt.models.{model_file}.{gate}.forward", _drop_copy, HookType.AFTER)
    HookRegistry.register(CACHE_SCALES, _keep_scales, HookType.AFTER)
    HookRegistry.register(TAKE_ADAPTER, _take_adapter, HookType.REPLACE)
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


def _take_adapter(adapter: Any, tensors: dict[str, torch.Tensor]) -> None:
    """The trainer frees its bucket once we reply, so we copy what SGLang has not joined anew."""
    for name, tensor in tensors.items():
        adapter.layers[get_layer_id(name)].weights[name] = tensor
    adapter._normalize_weights()
    in_bucket = {tensor.data_ptr() for tensor in tensors.values()}
    for layer in adapter.layers:
        layer.weights |= {name: x.clone() for name, x in layer.weights.items() if x.data_ptr() in in_bucket}
    torch.get_device_module().synchronize()
