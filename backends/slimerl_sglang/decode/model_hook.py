"""Sends a model's decode steps of few rows through our layers. Every other pass stays SGLang's."""

import functools
import logging
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.runner import get_is_capture_mode
from torch import Tensor

from slimerl_sglang.decode.layers import run_layers

MOST_ROWS = 128  # with more, cuBLAS's products are as fast as ours, or faster
LARGEST_HIDDEN = 4096  # the gain shrinks as the weights grow
MODELS = ("LlamaForCausalLM", "MistralForCausalLM", "Phi3ForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
ROPES = ("RotaryEmbedding", "Llama3RotaryEmbedding", "YaRNScalingRotaryEmbedding")  # only their tables differ
HEAD_DIMS = (64, 128)
# These settings wrap or replace the modules whose parameters we read.
NOT_WITH = (
    "enable_lora",
    "enable_torch_compile",
    "torchao_config",
    "cpu_offload_gb",
    "forward_hooks",
    "debug_tensor_dump_output_folder",
)


def use_our_layers(runner: Any) -> None:
    """Wrap the forward pass of the runner's model, if our layers compute what its own do."""
    if not (_settings_fit(runner) and _model_fits(runner.model) and _cache_fits(runner.token_to_kv_pool)):
        return
    model = runner.model
    stock = model.forward

    @functools.wraps(stock)
    @torch.no_grad()
    def forward(input_ids: Tensor, positions: Tensor, batch: Any, **others: Any) -> Any:
        is_few_rows = batch.forward_mode.is_decode() and len(input_ids) <= MOST_ROWS
        # Outside a CUDA graph, the host takes longer to launch Triton's kernels than SGLang's.
        is_eager = input_ids.is_cuda and not get_is_capture_mode()
        asks_for_more = any(value is not None for value in others.values())
        if not is_few_rows or is_eager or asks_for_more or model.capture_aux_hidden_states:
            return stock(input_ids, positions, batch, **others)
        embeddings = model.model.embed_tokens(input_ids)
        hidden = run_layers(model.model, embeddings, positions, batch=batch, pool=runner.token_to_kv_pool)
        return model.logits_processor(input_ids, hidden, model.lm_head, batch)

    model.forward = forward
    logging.getLogger(__name__).info(f"slimerl's layers are in use for up to {MOST_ROWS} rows")


def _settings_fit(runner: Any) -> bool:
    settings = runner.server_args
    # Our products are tuned for Hopper, and for weights of two bytes.
    if runner.device == "cuda" and (
        torch.cuda.get_device_capability() != (9, 0) or runner.dtype.itemsize != 2
    ):
        return False
    is_whole = settings.tp_size == 1 and settings.pp_size == 1 and settings.offload_group_size <= 0
    _, decode_backend = settings.get_attention_backends()
    return is_whole and decode_backend == "triton" and not any(getattr(settings, name) for name in NOT_WITH)


def _model_fits(model: Any) -> bool:
    if type(model).__name__ not in MODELS or model.quant_config is not None:
        return False
    layer = model.model.layers[0]
    attention = layer.self_attn
    rope = attention.rotary_emb
    plain_rope = type(rope).__name__ in ROPES and rope.is_neox_style and rope.rotary_dim == attention.head_dim
    hidden, width = layer.mlp.down_proj.weight.shape
    sizes_fit = hidden <= LARGEST_HIDDEN and hidden % 16 == 0 and width % 16 == 0
    return plain_rope and sizes_fit and attention.head_dim in HEAD_DIMS and attention.o_proj.bias is None


def _cache_fits(pool: Any) -> bool:
    return type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd"
