"""Puts our kernels into SGLang's registries. What they do not cover goes on to SGLang's own."""

import functools
import logging
import math
from typing import Any

import torch
from sglang.srt.layers import sampler
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.plugins.hook_registry import HookType
from torch import Tensor

from slimerl_sglang.decode.attention import Slots, attend, plan, prefill
from slimerl_sglang.decode.fp8_cache import Scales, store
from slimerl_sglang.decode.model_hook import use_our_layers
from slimerl_sglang.decode.pieces import Pieces
from slimerl_sglang.decode.sampling import Limits, Masks, sample
from slimerl_sglang.hooks import add_hook

VALUE_DIMS = (16, 32, 64, 128, 256, 512)
FP8_HEAD_DIMS = (64, 128, 256)
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"

# The FP8 scales, by layer. They belong to the process's one cache, which several back ends may share.
_scales: dict[int, Scales] = {}


def register() -> None:
    """Register the kernels under SGLang's own names, since its checks know no others."""
    register_attention_backend("triton")(_attention_for)
    for name in ("flashinfer", "pytorch"):
        sampler.register_sampler_backend(name, OnePassSampler)
    add_hook(f"{SCHEDULER}.run_event_loop", _free_scales, HookType.BEFORE)  # graphs are captured
    add_hook(f"{SCHEDULER}.flush_cache", _after_flush, HookType.AFTER)
    add_hook(f"{RUNNER}.init_attention_backends", use_our_layers, HookType.BEFORE)


def _attention_for(runner: Any) -> TritonAttnBackend:
    """Build the attention back end. An FP8 cache is ours only if no other back end reads it."""
    is_only_reader = runner.server_args.get_attention_backends() == ("triton", "triton")
    heads_fit = not runner.use_mla_backend and runner.model_config.head_dim in FP8_HEAD_DIMS
    if runner.kv_cache_dtype == torch.float8_e4m3fn and is_only_reader and heads_fit:
        return Fp8Attention(runner)
    return SharedPrefixAttention(runner)


@functools.cache
def _announce(kernel: str) -> None:
    """Say once in the engine's log that a kernel is ours, since it runs under SGLang's name."""
    logging.getLogger(__name__).info(f"slimerl's {kernel} is in use")


def _has_window(layer: Any) -> bool:
    return (layer.sliding_window_size or -1) >= 0


class SharedPrefixAttention(TritonAttnBackend):
    """SGLang's Triton back end, with our kernel for each layer that it covers."""

    decode_attention_fwd: Any  # the kernel that SGLang calls
    sliding_window_size: int | None

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.stock = self.decode_attention_fwd
        self.shared = torch.compiler.disable(self._attend)
        self.last_layer = math.inf
        self.new_step = True
        # A model's window counts the earlier keys, but SGLang's back end counts a token's own key too.
        if self.sliding_window_size:
            self.sliding_window_size += 1

    def forward_decode(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        cache = self.token_to_kv_pool.get_key_buffer(layer.layer_id)
        plain_layer = not _has_window(layer) and not layer.logit_cap and layer.v_head_dim in VALUE_DIMS
        plain_cache = self.dcp_size == 1 and cache.ndim == 3 and cache.dtype == q.dtype
        if plain_layer and plain_cache:
            self.new_step = layer.layer_id <= self.last_layer
            self.last_layer = layer.layer_id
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
        """Stand in for SGLang's kernel, whose arguments these are."""
        if self.new_step:
            _announce("decode attention")
            self.pieces = plan(query, values, indptr, slots)
        scale = others[4]  # it follows four buffers and counts that only SGLang's kernel needs
        attend(
            query,
            keys,
            values,
            output,
            slots=slots,
            pieces=self.pieces,
            scale=scale,
            sinks=sinks,
            starts_early=not self.new_step,
        )


class Fp8Attention(SharedPrefixAttention):
    """Writes and reads an FP8 cache with our kernels alone, in every layer, in prefill and in decoding.

    SGLang's kernels take the scales as Python numbers, which a CUDA graph would freeze, or ignore the scales
    for a cached prefix.
    """

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.plans: dict[bool, Pieces] = {}  # this step's, for layers with a window and for those without
        if not _scales:
            # Made here, the scales are outside the memory that a release discards.
            for layer_id in range(runner.model_config.num_hidden_layers):
                _scales[layer_id] = Scales(self.device)
            _announce("FP8 cache")

    @torch.compiler.disable
    def forward_decode(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        keys, values = self._write(k, v, layer, forward_batch)
        query = q.reshape(-1, layer.tp_q_head_num, layer.head_dim)
        output = query.new_empty(query.shape)
        cached = self._cached_slots(layer)
        if layer.layer_id <= self.last_layer:
            _announce("decode attention")
            self.plans = {}
        self.last_layer = layer.layer_id
        is_planned = _has_window(layer) in self.plans
        if not is_planned:
            self.plans[_has_window(layer)] = plan(query, values, cached.indptr, cached.slots)
        attend(
            query,
            keys,
            values,
            output,
            slots=cached.slots,
            pieces=self.plans[_has_window(layer)],
            scale=layer.scaling,
            sinks=sinks,
            scales=_scales[layer.layer_id],
            starts_early=is_planned,
        )
        return output.flatten(1)

    @torch.compiler.disable
    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        # This runs in Python for every batch: the prefill graphs of a Triton back end break at attention.
        scales = _scales[layer.layer_id]
        if scales.may_change:
            scales.choose(k, v)
        keys, values = self._write(k, v, layer, forward_batch)
        query = q.reshape(-1, layer.tp_q_head_num, layer.head_dim)
        # DP attention pads a batch. What the padding got here would count towards the next layers' scales.
        output = query.new_zeros(query.shape)
        prefill(
            query,
            keys,
            values,
            output,
            scales=scales,
            prefixes=self._cached_slots(layer),
            new=Slots(self.forward_metadata.qo_indptr, self._new_slots(layer, forward_batch)),
            most_new=self.forward_metadata.max_extend_len,
            scale=layer.scaling,
            window=layer.sliding_window_size if _has_window(layer) else None,
            sinks=sinks,
        )
        return output.flatten(1)

    def _write(self, k: Tensor, v: Tensor, layer: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """Store the batch's keys and values, and return the layer's cache of each."""
        keys, values = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        if keys.ndim != 3 or keys.shape != values.shape or layer.logit_cap:
            raise ValueError("slimerl's FP8 cache needs SGLang's default cache layout, and no cap on scores")
        store(k, v, keys, values, slots=self._new_slots(layer, batch), scales=_scales[layer.layer_id])
        return keys, values

    def _new_slots(self, layer: Any, batch: Any) -> Tensor:
        """Return the slots of the batch's tokens in this layer's cache."""
        metadata = self.forward_metadata
        if self.use_sliding_window_kv_pool:
            _, in_window_pool = self.token_to_kv_pool.layers_mapping[layer.layer_id]
            if in_window_pool:
                return metadata.swa_out_cache_loc
        if metadata.out_cache_loc_full_physical is not None:
            return metadata.out_cache_loc_full_physical
        return batch.out_cache_loc

    def _cached_slots(self, layer: Any) -> Slots:
        """Return the slots that this layer reads: in prefill, only those before the new tokens."""
        metadata = self.forward_metadata
        if _has_window(layer):
            return Slots(metadata.window_kv_indptr, metadata.window_kv_indices)
        return Slots(metadata.kv_indptr, metadata.kv_indices)


def _after_flush(flushed: bool, *args: Any, **kwargs: Any) -> None:
    if flushed:  # SGLang refuses while it has requests
        _free_scales()


def _free_scales(*args: Any, **kwargs: Any) -> None:
    """Let the next prefill choose new scales, now that the cache is empty."""
    for scales in _scales.values():
        scales.may_change = True


class OnePassSampler(sampler.Sampler):
    """SGLang's sampler, with our kernels for every batch but a seeded one."""

    def forward(
        self, output: Any, info: Any, return_logprob: bool, top_counts: Any, token_ids: Any, positions: Tensor
    ) -> Tensor:
        is_idle = not len(info.temperatures)  # a DP rank with no requests still takes part in each step
        if is_idle or self.enable_deterministic or sampler.SGLANG_RETURN_ORIGINAL_LOGPROB:
            return super().forward(output, info, return_logprob, top_counts, token_ids, positions)
        _announce("sampler")
        logits = self._preprocess_logits(output.next_token_logits, info)
        wants_masks = any(info.return_sampling_masks or ())
        limits = None
        if info.need_top_k_sampling or info.need_top_p_sampling or info.need_min_p_sampling:
            mask_width = info.sampling_mask_max_top_k if wants_masks else 0
            limits = Limits(top_ks=info.top_ks, top_ps=info.top_ps, min_ps=info.min_ps, mask_width=mask_width)
        draws = sample(logits, info.temperatures, limits)
        if wants_masks and draws.masks:  # SGLang refuses a request for masks that has no top-k
            _attach_masks(output, draws.masks, wanted=info.return_sampling_masks)
        if return_logprob and (any(top_counts or ()) or any(ids is not None for ids in token_ids or ())):
            temperatures = torch.where(info.top_ks[:, None] > 1, info.temperatures, 1.0)
            log_probs = (logits / temperatures).log_softmax(-1)
            lists = self.output_logprob_processor.compute_logprobs(
                log_probs, top_counts, token_ids, draws.tokens
            )
            lists.write_output_to(output)
        elif return_logprob:
            output.next_token_logprobs = draws.log_probs
        self._sync_token_ids_across_tp(draws.tokens, info)
        return draws.tokens


def _attach_masks(output: Any, masks: Masks, wanted: list[bool]) -> None:
    """Give SGLang the masks of the rows that asked for them, as lists. This waits for the device."""
    sizes = masks.sizes.tolist()
    log_probs = masks.log_probs.tolist()
    widest = max(size for size, wants in zip(sizes, wanted, strict=True) if wants)
    ids = masks.ids[:, :widest].cpu().numpy()
    output.next_token_sampling_mask_idx = [
        ids[row, : sizes[row]].tolist() if wants else None for row, wants in enumerate(wanted)
    ]
    output.next_token_sampling_logprobs = [
        log_probs[row] if wants else None for row, wants in enumerate(wanted)
    ]
