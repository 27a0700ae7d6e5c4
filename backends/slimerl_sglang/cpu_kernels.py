"""Replaces with plain torch the GPU kernels that some of SGLang's models call whatever the platform."""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu, softplus


def for_delta_nets() -> None:
    """Replace the kernels of Qwen3.5's gated delta nets."""
    from sglang.kernels.ops.attention.fla import layernorm_gated
    from sglang.srt.layers.attention.linear import gdn_backend
    from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
    from sglang.srt.models import qwen2_moe, qwen3_5

    qwen3_5.fused_qkvzba_split_reshape_cat_contiguous = _split_projections
    qwen3_5.fused_sigmoid_mul = lambda x, gate, **unused: x * gate.reshape(x.shape).sigmoid()
    qwen2_moe.fused_gate_sigmoid_mul_add = lambda x, gate, shared, total: total.add_(
        shared * (x @ gate).sigmoid()[:, None]
    )
    layernorm_gated.rms_norm_gated = lambda x, weight, z, eps, **unused: (
        torch.rms_norm(x, weight.shape, weight, eps) * silu(z)
    )
    gdn_backend.fused_gdn_gating = _gates
    gdn_backend.causal_conv1d_fn = convolve_prompts
    gdn_backend.causal_conv1d_update = convolve_tokens
    TritonGDNKernel.extend = staticmethod(_rule_on_prompts)
    TritonGDNKernel.decode = staticmethod(_rule_on_tokens)
    TritonGDNKernel.supports_packed_decode = False


def for_grouped_delta_nets() -> None:
    """Replace the kernels of Qwen3-Next, which groups a delta net's projections by key head."""
    from sglang.srt.models import qwen3_next

    for_delta_nets()
    qwen3_next.fused_qkvzba_split_reshape_cat = _split_grouped_projections
    qwen3_next.FusedRMSNormGated.forward = lambda norm, x, gate: (
        torch.rms_norm(x, norm.weight.shape, norm.weight.to(x.dtype), norm.eps) * silu(gate)
    )


def _split_grouped_projections(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    values = value_heads // key_heads * value_size
    *qkv, gate = qkvz.unflatten(1, (key_heads, -1)).split([key_size, key_size, values, values], -1)
    b, a = ba.unflatten(1, (key_heads, -1)).chunk(2, -1)
    joined = torch.cat([part.flatten(1) for part in qkv], -1)
    return joined, gate.reshape(-1, value_heads, value_size), b.flatten(1), a.flatten(1)


def _split_projections(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    qkv, gate = qkvz.tensor_split([-value_heads * value_size], -1)
    return qkv, gate.unflatten(1, (value_heads, value_size)), *ba.chunk(2, -1)


def _gates(log_rate: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    log_decay = -log_rate.exp() * softplus(a + bias)
    strength = b.sigmoid()
    return log_decay[None], strength[None]


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor) -> Tensor:
    """Convolve `x`, [requests, channels, tokens], and keep each request's last inputs in `states`."""
    joined = torch.cat([states[slots], x], -1)
    states[slots] = joined[..., x.shape[-1] :]
    return silu(conv1d(joined, weight[:, None], bias, groups=len(weight)))


def convolve_prompts(x: Tensor, weight: Tensor, bias: Tensor | None, **batch: Any) -> Tensor:
    """Stand in for causal_conv1d_fn."""
    states = batch["conv_states"]
    slots = batch["cache_indices"]
    states[slots[~batch["has_initial_state"]]] = 0
    lengths = list(batch["seq_lens_cpu"])
    *prompts, padding = x.split([*lengths, x.shape[-1] - sum(lengths)], -1)  # DP attention pads a batch
    parts = zip(prompts, slots.split(1), strict=True)
    outputs = [_convolve(part[None], weight, bias, states, slot)[0] for part, slot in parts]
    return torch.cat([*outputs, padding], -1)


def convolve_tokens(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, *unused: Any, conv_state_indices: Tensor
) -> Tensor:
    """Stand in for causal_conv1d_update."""
    return _convolve(x[..., None], weight, bias, states, real_slots(conv_state_indices))[..., 0]


def real_slots(slots: Tensor) -> Tensor:
    """Give a padding request, which SGLang marks with -1, the slot that no request has."""
    return slots.clamp(min=0)


def _rule(columns: list[Tensor], states: Tensor, slots: Tensor) -> Tensor:
    """Apply the delta rule to queries, keys, values, decays and strengths: [requests, tokens, heads, ...]."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as model

    query, key, value, *gates = columns
    repeats = value.shape[2] // key.shape[2]
    rule: Any = model.torch_recurrent_gated_delta_rule
    if query.shape[1] > 8:
        rule = model.torch_chunk_gated_delta_rule
    output, state = rule(
        query.repeat_interleave(repeats, dim=2),
        key.repeat_interleave(repeats, dim=2),
        value,
        *gates,
        initial_state=states[slots].mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    states[slots] = state.mT
    return output


def _rule_on_prompts(*columns: Tensor, **batch: Any) -> tuple[Tensor, None, None]:
    spans = itertools.pairwise(batch["query_start_loc"].tolist())
    outputs = []
    for (start, end), slot in zip(spans, batch["cache_indices"].split(1), strict=True):
        prompt = [column[:, start:end] for column in columns]
        outputs.append(_rule(prompt, batch["ssm_states"], slot))
    output = torch.cat(outputs, 1)
    padding = columns[0].shape[1] - output.shape[1]
    return pad(output, (0, 0, 0, 0, 0, padding)), None, None


def _rule_on_tokens(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **batch: Any) -> Tensor:
    log_decay, strength = _gates(batch["A_log"], a, b, batch["dt_bias"])
    columns = [column.transpose(0, 1) for column in (q, k, v, log_decay, strength)]
    return _rule(columns, batch["ssm_states"], real_slots(batch["cache_indices"])).transpose(0, 1)


def for_joint_norms() -> None:
    """Norm MiniMax-M2's queries and keys by the plain torch that SGLang keeps for other CPUs."""
    from sglang.srt.models import minimax_m2

    norm = minimax_m2.MiniMaxM2RMSNormTP
    norm.forward = inspect.unwrap(norm.forward)  # or torch would compile it
    minimax_m2.MiniMaxM2QKRMSNorm.forward = minimax_m2.MiniMaxM2QKRMSNorm._forward_cpu


def for_latent_attention() -> None:
    """Always attend to the latents. The path that expands keys would read cached latents as keys."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)


def for_gemma_4() -> None:
    """Replace Gemma 4's cap on logits, and give it GELU experts, its routers' norms and its two caches."""
    from sglang.srt.layers import layernorm, logits_processor
    from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
    from sglang.srt.mem_cache import kv_cache_configurator

    def experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
        tokens = dispatch_output.hidden_states
        output = moe_forward_native(layer, tokens, dispatch_output.topk_output, method.moe_runner_config)
        return StandardCombineInput(hidden_states=output)

    _accept_plain_attention()
    logits_processor.fused_softcap = lambda logits, cap: logits.div_(cap).tanh_().mul_(cap)
    UnquantizedFusedMoEMethod.forward_cpu = experts
    UnquantizedFusedMoEMethod.forward_native = experts
    # As on a GPU, a norm with no weight of its own still applies the one that a router has folded into it.
    layernorm.Gemma4RMSNorm.forward_native = lambda norm, x: torch.rms_norm(
        x, norm.weight.shape, norm.weight, norm.eps
    )
    # A platform from outside gets one pool, which cannot hold heads of two sizes.
    kv_cache_configurator.current_platform = SimpleNamespace(is_out_of_tree=lambda: False)


def for_sinks() -> None:
    """Give the plain torch attention gpt-oss's sinks."""
    from sglang.srt.layers.attention import torch_native_backend as native

    def taking_sinks(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*args: Any, sinks: Tensor, **kwargs: Any) -> Tensor:
            native.scaled_dot_product_attention = functools.partial(_attend_with_sinks, sinks)
            return forward(*args, **kwargs)

        return call

    backend = native.TorchNativeAttnBackend
    backend.forward_extend = taking_sinks(backend.forward_extend)
    backend.forward_decode = taking_sinks(backend.forward_decode)
    _accept_plain_attention()


def _accept_plain_attention() -> None:
    """Pass SGLang's check, which for some models accepts only a few back ends, all of them on a GPU."""
    from sglang.srt.server_args import ServerArgs

    def as_if_on_triton(args: Any) -> None:
        with mock.patch.object(ServerArgs, "_resolved_attention_backends", return_value=("triton", "triton")):
            adjust(args)

    adjust = ServerArgs._handle_model_specific_adjustments
    ServerArgs._handle_model_specific_adjustments = as_if_on_triton


def _attend_with_sinks(sinks: Tensor, q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Tensor:
    repeats = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(repeats, dim=1)
    v = v.repeat_interleave(repeats, dim=1)
    logits = q @ k.mT * settings["scale"]
    visible = settings["attn_mask"]
    if settings["is_causal"]:
        visible = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
    if visible is not None:
        logits = logits.masked_fill(~visible, -torch.inf)
    logits = pad(logits, (0, 1))  # one more column, for the sinks
    logits[..., -1] = sinks[:, None]
    return logits.softmax(-1)[..., :-1] @ v
