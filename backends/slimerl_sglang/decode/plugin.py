"""Puts our kernels into SGLang's registries. What they do not cover goes on to SGLang's own."""

import functools
import logging
import math
from typing import Any

import torch
from sglang.srt.layers import sampler
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from torch import Tensor

from slimerl_sglang.decode.attention import attend, plan
from slimerl_sglang.decode.sampling import sample

VALUE_DIMS = (16, 32, 64, 128, 256, 512)


def register() -> None:
    """Under SGLang's own names, since its checks of a model or a flag know no others."""
    register_attention_backend("triton")(SharedPrefixAttention)
    for name in ("flashinfer", "pytorch"):
        sampler.register_sampler_backend(name, OnePassSampler)


@functools.cache
def _announce(kernel: str) -> None:
    """Once, in the engine's log, since they run under SGLang's names."""
    logging.getLogger(__name__).info(f"slimerl's {kernel} is in use")


class SharedPrefixAttention(TritonAttnBackend):
    decode_attention_fwd: Any  # the kernel that SGLang calls
    sliding_window_size: int | None

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.stock, self.shared = self.decode_attention_fwd, torch.compiler.disable(self._attend)
        self.last_layer, self.new_step = math.inf, True
        if self.sliding_window_size:  # it counts earlier keys, but this back end puts a token's own in it too
            self.sliding_window_size += 1

    def forward_decode(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        cache = self.token_to_kv_pool.get_key_buffer(layer.layer_id)
        plain = (layer.sliding_window_size or -1) < 0 and not layer.logit_cap and self.dcp_size == 1
        if plain and cache.ndim == 3 and cache.dtype == q.dtype and layer.v_head_dim in VALUE_DIMS:
            self.new_step, self.last_layer = layer.layer_id <= self.last_layer, layer.layer_id
            self.decode_attention_fwd = self.shared
        else:
            self.decode_attention_fwd = self.stock
        return super().forward_decode(q, k, v, layer, *args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        output: Tensor,
        indptr: Tensor,
        slots: Tensor,
        *others: Any,
        sinks: Tensor | None,
        **unused: Any,
    ) -> None:
        """The arguments are those of SGLang's kernel, whose own buffers and splits come before the scale."""
        if self.new_step:
            _announce("decode attention")
            self.pieces = plan(query, values, indptr, slots)
        attend(query, keys, values, output, slots, self.pieces, others[4], sinks)


class OnePassSampler(sampler.Sampler):
    def forward(
        self, output: Any, info: Any, return_logprob: bool, top_counts: Any, token_ids: Any, positions: Tensor
    ) -> Tensor:
        narrowed = (
            info.is_all_greedy
            or info.need_top_p_sampling
            or info.need_top_k_sampling
            or info.need_min_p_sampling
        )
        asks_more = any(info.return_sampling_masks or ()) or any(top_counts or ()) or any(token_ids or ())
        if narrowed or asks_more or self.enable_deterministic or sampler.SGLANG_RETURN_ORIGINAL_LOGPROB:
            return super().forward(output, info, return_logprob, top_counts, token_ids, positions)
        _announce("sampler")
        tokens, log_probs = sample(self._preprocess_logits(output.next_token_logits, info), info.temperatures)
        if return_logprob:
            output.next_token_logprobs = log_probs
        self._sync_token_ids_across_tp(tokens, info)
        return tokens
