"""Compiles the CUDA kernels that SGLang 0.5.17 will ask for, side by side, while an engine's ranks start.

A rank would compile each one at its first use, for about 10 s. It now finds the kernel in the cache, or
waits for the lock on its build. So a wrong guess only wastes a core, and a rank repeats and reports a build
that failed.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.kernels.jit.utils.arch import get_jit_cuda_arch
from sglang.kernels.ops.activation.activation import activation_module
from sglang.kernels.ops.attention.clamp_position import _jit_clamp_position_module
from sglang.kernels.ops.attention.rope import _jit_fused_rope_module
from sglang.kernels.ops.kvcache.kvcache import _jit_kvcache_module
from sglang.kernels.ops.layernorm.norm import _jit_qknorm_module

from slimerl.config.hub import read_architecture

DTYPE = torch.bfloat16  # of the Plan's engines on a GPU


def start(settings: Any) -> None:
    """Start the builds for an engine with these settings, and return at once."""
    # SGLang sets this for each build and then removes it, which threads would do under each other.
    os.environ["TVM_FFI_CUDA_ARCH_LIST"] = get_jit_cuda_arch().target_name
    threads = ThreadPoolExecutor()
    for build in builds_for(settings):
        threads.submit(build)
    threads.shutdown(wait=False)


def builds_for(settings: Any) -> Iterator[Callable[[], object]]:
    """Yield a function that compiles each kernel of the model's common layers."""
    model = read_architecture(Path(settings.model_path))
    yield partial(_jit_clamp_position_module, torch.int64)
    if not model.ungated_mlps:
        yield partial(activation_module, DTYPE)
    attention_ranks = (
        settings.tp_size // settings.dp_size if settings.enable_dp_attention else settings.tp_size
    )
    for layer, _ in model.attention_kinds:
        if layer.rotary_dim:
            yield partial(_jit_fused_rope_module, not layer.rope_interleaved, layer.rotary_dim, DTYPE, DTYPE)
        if layer.qk_norm and not layer.joint_qk_norm:
            yield partial(_jit_qknorm_module, layer.head_dim, DTYPE)
        if not layer.latent and "fp8" not in settings.kv_cache_dtype:
            row_bytes = max(layer.kv_heads // attention_ranks, 1) * layer.head_dim * DTYPE.itemsize
            yield partial(_jit_kvcache_module, row_bytes, row_bytes)
