"""Replaces with plain torch the GPU kernels that SGLang's Nemotron-H calls whatever the platform."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from slimerl_sglang.cpu_kernels import convolve_prompts, convolve_tokens, real_slots

CHUNK = 64  # the tokens of a prompt that are scanned at once


def for_nemotron() -> None:
    """Replace the kernels of Mamba-2, of the router's product, and of experts that have no gate."""
    from sglang.srt.layers.attention.mamba import mamba
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    mamba.causal_conv1d_fn_triton = convolve_prompts
    mamba.causal_conv1d_update_triton = convolve_tokens
    mamba.mamba_chunk_scan_combined = _scan_prompts
    mamba.selective_state_update = _scan_tokens
    UnquantizedFusedMoEMethod.forward_native = _ungated_experts
    multiply = torch.mm

    def product(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
        return multiply(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), **kwargs)

    torch.mm = product  # type: ignore[assignment]


def _scan(columns: list[Tensor], rate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return what the tokens read, and the state after them, which is [requests, heads, values, keys].

    The columns are values, time steps, keys and queries, each [requests, tokens, heads or groups, size].
    """
    value, step, key, query = (column.float().transpose(1, 2) for column in columns)
    repeats = value.shape[1] // key.shape[1]
    key = key.repeat_interleave(repeats, 1)
    query = query.repeat_interleave(repeats, 1)
    written = value * step
    decayed = (step * rate[:, None, None]).cumsum(2)  # the log of the decay since the first token
    between = (decayed - decayed.mT).tril().exp().tril()
    read = query @ state.mT * decayed.exp() + (query @ key.mT * between) @ written
    total = decayed[:, :, -1:]
    return read.transpose(1, 2), state * total.exp() + (written * (total - decayed).exp()).mT @ key


def _scan_prompts(
    value: Tensor, time: Tensor, rate: Tensor, key: Tensor, query: Tensor, **batch: Any
) -> tuple[None, Tensor]:
    """Write the outputs of prompts that lie end to end, and return each one's last state."""
    step = softplus(time.float() + batch["dt_bias"])[..., None]
    bounds = batch["cu_seqlens"].tolist()
    states = batch["initial_states"]
    if states is None:
        states = step.new_zeros(len(bounds) - 1, *value.shape[2:], key.shape[-1])
    output = batch["out"].copy_(batch["D"][:, None] * value)
    last_states = []
    for (start, end), state in zip(itertools.pairwise(bounds), states.float().split(1), strict=True):
        for first in range(start, end, CHUNK):
            chunk = slice(first, min(first + CHUNK, end))
            read, state = _scan([column[:, chunk] for column in (value, step, key, query)], rate, state)
            output[:, chunk] += read
        last_states.append(state)
    return None, torch.cat(last_states).to(batch["state_dtype"])


def _scan_tokens(states: Tensor, *tensors: Tensor, **batch: Any) -> None:
    """Write the output of each request's one token. SGLang expands a head's numbers to its state's shape."""
    value, time, rate, key, query, skip = tensors
    slots = real_slots(batch["state_batch_indices"])
    step = softplus(time.float() + batch["dt_bias"])[..., :1]
    columns = [column[:, None] for column in (value, step, key, query)]
    read, state = _scan(columns, rate[:, 0, 0], states[slots].float())
    states[slots] = state.to(states.dtype)
    batch["out"].copy_(read[:, 0] + skip * value)


def _ungated_experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
    """Run the experts that this rank holds. SGLang marks a token's other experts with -1."""
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    x = dispatch_output.hidden_states
    weights, chosen, _ = dispatch_output.topk_output
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        active = linear(x[tokens], layer.w13_weight[expert]).relu().square()
        output.index_add_(0, tokens, linear(active, layer.w2_weight[expert]) * weights[tokens, choices, None])
    scaled = output * method.moe_runner_config.routed_scaling_factor
    return StandardCombineInput(hidden_states=scaled.to(x.dtype))
