"""Holds the kernels of a layer of experts. They sum in fp32, and use no atomic additions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimerl_megatron.layers.backward_kernels import gate_and_slope

BLOCK = 1024
# A tile of a weight's gradient is height x block, and each step adds `step` rows of tokens to it.
# Three stages of these fit in the shared memory of any card.
GRADIENT_TILES = {"height": 128, "block": 128, "step": 64, "num_warps": 4, "num_stages": 3}


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Return, for each token, the sum of its rows. `places` is [tokens, top_k]; negative ones are skipped."""
    tokens, top_k = places.shape
    width = rows.shape[1]
    total = rows.new_empty(tokens, width)
    _sum_rows[(tokens * triton.cdiv(width, BLOCK),)](
        rows=rows.contiguous(), places=places, total=total, top_k=top_k, width=width, block=BLOCK
    )
    return total


def weighted_swiglu_backward(
    grad: Tensor, x: Tensor, probs: Tensor, gelu: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x and of the rows' weights, and the weighted output, computed again."""
    rows, width = grad.shape
    grad = grad.contiguous()
    x = x.contiguous()
    grad_x = torch.empty_like(x)
    grad_probs = torch.empty_like(probs)
    output = torch.empty_like(grad)
    _weighted_swiglu[(rows,)](
        grad=grad,
        x=x,
        probs=probs.contiguous(),
        grad_x=grad_x,
        grad_probs=grad_probs,
        output=output,
        width=width,
        block=min(triton.next_power_of_2(width), BLOCK),
        gelu=gelu,
    )
    return grad_x, grad_probs, output


def add_weight_gradients(total: Tensor, grad: Tensor, x: Tensor, ends: Tensor) -> None:
    """Add `grad.T @ x` of each expert's rows to that expert's part of `total`.

    `total` is [experts, outputs, inputs], in fp32. `ends` gives the row at which each expert's rows end.
    """
    experts, outputs, inputs = total.shape
    tiles = triton.cdiv(outputs, GRADIENT_TILES["height"]) * triton.cdiv(inputs, GRADIENT_TILES["block"])
    _weight_gradients[tiles, experts](
        total=total,
        grad=grad.contiguous(),
        x=x.contiguous(),
        ends=ends,
        outputs=outputs,
        inputs=inputs,
        **GRADIENT_TILES,
    )


@triton.jit
def _sum_rows(
    rows: tl.tensor,
    places: tl.tensor,
    total: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A program takes one block of one token."""
    blocks = tl.cdiv(width, block)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    at = tl.program_id(0) % blocks * block + tl.arange(0, block)
    sums = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        place = tl.load(places + token * top_k + choice)
        sums += tl.load(rows + place * width + at, (at < width) & (place >= 0), 0.0)
    tl.store(total + token * width + at, sums, at < width)


@triton.jit
def _weighted_swiglu(
    grad: tl.tensor,
    x: tl.tensor,
    probs: tl.tensor,
    grad_x: tl.tensor,
    grad_probs: tl.tensor,
    output: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    gelu: tl.constexpr,
) -> None:
    """A program takes one row. A row of x holds its gates, and then its ups."""
    row = tl.program_id(0).to(tl.int64)
    prob = tl.load(probs + row)
    prob_gradient = tl.zeros([block], tl.float32)
    for start in range(0, width, block):
        at = start + tl.arange(0, block)
        inside = at < width
        gates = 2 * row * width + at
        gate = tl.load(x + gates, inside, 0.0).to(tl.float32)
        up = tl.load(x + gates + width, inside, 0.0).to(tl.float32)
        upstream = tl.load(grad + row * width + at, inside, 0.0).to(tl.float32)
        active, slope = gate_and_slope(gate, gelu)
        prob_gradient += upstream * active * up
        tl.store(grad_x + gates, prob * upstream * up * slope, inside)
        tl.store(grad_x + gates + width, prob * upstream * active, inside)
        tl.store(output + row * width + at, active * up * prob, inside)
    tl.store(grad_probs + row, tl.sum(prob_gradient))


@triton.jit
def _weight_gradients(
    total: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """A program takes one tile of one expert. Neighbouring programs read the same rows, from the cache."""
    expert = tl.program_id(1)
    start = tl.load(ends + expert - 1, expert > 0, 0)
    count = tl.load(ends + expert) - start
    if count == 0:
        return
    blocks = tl.cdiv(inputs, block)
    out_at = tl.program_id(0) // blocks * height + tl.arange(0, height)
    in_at = tl.program_id(0) % blocks * block + tl.arange(0, block)
    row = tl.arange(0, step)[:, None]
    grad += start.to(tl.int64) * outputs
    x += start.to(tl.int64) * inputs

    sums = tl.zeros([height, block], tl.float32)
    for done in range(0, count, step):
        live = row < count - done
        left = tl.load(grad + (row * outputs + out_at[None, :]), live & (out_at < outputs)[None, :], 0.0)
        right = tl.load(x + (row * inputs + in_at[None, :]), live & (in_at < inputs)[None, :], 0.0)
        sums = tl.dot(tl.trans(left), right, sums)
        grad += step * outputs
        x += step * inputs

    tile = total + expert.to(tl.int64) * outputs * inputs + (out_at[:, None] * inputs + in_at[None, :])
    inside = (out_at < outputs)[:, None] & (in_at < inputs)[None, :]
    tl.store(tile, tl.load(tile, inside) + sums, inside)
