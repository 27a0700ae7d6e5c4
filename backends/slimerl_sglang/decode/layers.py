"""Runs a decode step of a few rows through the layers of Llama, Qwen2 or Qwen3, with our kernels.

Such a step spends more time between kernels than on reading its weights. Here a layer has fewer kernels, and
each starts before the last one ends. They read the parameters of SGLang's modules where those lie, and so
follow every update. Sums stay in fp32 until they are the input of a product.
"""

from typing import Any

import torch
from torch import Tensor

from slimerl_sglang.decode.between import Cache, HeadNorms, add_and_norm, finish_heads
from slimerl_sglang.decode.products import partial_products, swiglu_product


def run_layers(model: Any, embeddings: Tensor, positions: Tensor, batch: Any, pool: Any) -> Tensor:
    """Return the hidden states after the last norm. `model`, `batch` and the cache's `pool` are SGLang's."""
    residual = torch.zeros_like(embeddings, dtype=torch.float32)
    parts = embeddings[None]
    for layer in model.layers:
        x = _add_and_norm(parts, residual, layer.input_layernorm)
        x = _attend(layer.self_attn, x, positions=positions, batch=batch, pool=pool)
        parts = partial_products(x, layer.self_attn.o_proj.weight)
        x = _add_and_norm(parts, residual, layer.post_attention_layernorm)
        x = swiglu_product(x, layer.mlp.gate_up_proj.weight)
        parts = partial_products(x, layer.mlp.down_proj.weight)
    return _add_and_norm(parts, residual, model.norm)


def _add_and_norm(parts: Tensor, residual: Tensor, norm: Any) -> Tensor:
    return add_and_norm(parts, residual, weight=norm.weight, epsilon=norm.variance_epsilon)


def _attend(attention: Any, x: Tensor, positions: Tensor, batch: Any, pool: Any) -> Tensor:
    """Return the input of the attention's output projection."""
    norms = None
    if hasattr(attention, "q_norm"):
        epsilon = attention.q_norm.variance_epsilon
        norms = HeadNorms(query=attention.q_norm.weight, key=attention.k_norm.weight, epsilon=epsilon)
    keys, values = pool.get_kv_buffer(attention.attn.layer_id)
    cache = None  # the attention's back end stores into a cache in FP8
    if keys.dtype == x.dtype:
        cache = Cache(keys=keys, values=values, slots=batch.out_cache_loc)
    heads = finish_heads(
        partial_products(x, attention.qkv_proj.weight),
        bias=attention.qkv_proj.bias,
        norms=norms,
        rotations=attention.rotary_emb.cos_sin_cache,
        positions=positions,
        kv_heads=attention.num_kv_heads,
        dtype=x.dtype,
        cache=cache,
    )
    q, k, v = heads.split([attention.q_size, attention.kv_size, attention.kv_size], dim=1)
    return attention.attn(q, k, v, batch, save_kv_cache=cache is None)
