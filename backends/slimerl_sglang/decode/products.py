"""Multiplies a few rows by a weight, in little more than the time that it takes to read the weight.

A product starts while earlier kernels still run, and fetches the first part of its weight meanwhile. A weight
with few outputs would leave most of the card idle, so its inputs are split among several programs. Their
partial sums stay apart, and the kernel that reads them adds them up.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from slimerl_sglang.decode.overlap import overlaps, prefetch

PROGRAMS = 132  # the inputs are split until there are about this many: one for each multiprocessor
MOST_SPLITS = 8
FETCHED_BYTES = 4 << 20  # of the weight, before the rows are ready. More would slow the kernels that run
LAST_BYTES = 12 << 20  # the next kernel starts when this much of the weight is left to read


@dataclass(frozen=True, kw_only=True)
class Tiles:
    """How a product divides its work."""

    rows: int
    outputs: int
    inputs: int
    stages: int


def tiles_for(rows: int, gated: bool) -> Tiles:
    """Return the tiles that are fastest on an H200."""
    height = min(max(triton.next_power_of_2(rows), 16), 128)
    if gated and height <= 32:
        return Tiles(rows=height, outputs=64, inputs=128, stages=3)
    if gated:
        return Tiles(rows=height, outputs=128, inputs=64, stages=6)
    if height <= 64:
        return Tiles(rows=height, outputs=64, inputs=128, stages=6 if height == 16 else 5)
    return Tiles(rows=height, outputs=64, inputs=64, stages=6)


def partial_products(x: Tensor, weight: Tensor) -> Tensor:
    """Return [splits, rows, outputs] in fp32, whose sum over the splits is `x @ weight.T`."""
    rows = len(x)
    outputs, inputs = weight.shape
    tiles = tiles_for(rows, gated=False)
    unsplit = triton.cdiv(rows, tiles.rows) * triton.cdiv(outputs, tiles.outputs)
    splits = min(max(PROGRAMS // unsplit, 1), triton.cdiv(inputs, tiles.inputs), MOST_SPLITS)
    parts = x.new_empty(splits, rows, outputs, dtype=torch.float32)
    _launch(x, weight, parts, tiles=tiles, splits=splits, gated=False)
    return parts


def swiglu_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return `silu(x @ gate.T) * (x @ up.T)`, where `weight` is `gate` followed by `up`."""
    output = x.new_empty(len(x), len(weight) // 2)
    _launch(x, weight, output, tiles=tiles_for(len(x), gated=True), splits=1, gated=True)
    return output


def _launch(x: Tensor, weight: Tensor, output: Tensor, tiles: Tiles, splits: int, gated: bool) -> None:
    rows = len(x)
    outputs, inputs = weight.shape
    bytes_an_input = outputs * weight.itemsize
    fetched_inputs = min(FETCHED_BYTES // bytes_an_input, inputs)
    overlap = overlaps(x.device)
    _multiply[triton.cdiv(rows, tiles.rows), splits, triton.cdiv(outputs, tiles.outputs)](
        x=x,
        weight=weight,
        output=output,
        rows=rows,
        outputs=outputs,
        inputs=inputs,
        run=fetched_inputs // (2 * splits) // 16 * 16,
        signal=inputs - LAST_BYTES // bytes_an_input,
        height=tiles.rows,
        width=tiles.outputs,
        depth=tiles.inputs,
        gated=gated,
        overlap=overlap,
        num_warps=tiles.outputs // 16,
        num_stages=tiles.stages,
        launch_pdl=overlap,
    )


@triton.jit(do_not_specialize=["rows", "run", "signal"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    run: tl.tensor,  # how many weights each thread fetches early. An output has two threads in each split
    signal: tl.tensor,  # the input at which the next kernel may start
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    gated: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """A program takes a tile of rows and outputs. The splits take the tiles of inputs in turn."""
    row = (tl.program_id(0) * height + tl.arange(0, height))[:, None]
    split = tl.program_id(1)
    column = tl.program_id(2) * width + tl.arange(0, width)
    source = tl.minimum(column, outputs - 1)
    if gated:  # so that each gate lies beside the output that it scales
        source = source // 2 + source % 2 * (outputs // 2)
    weight += source.to(tl.int64)[:, None] * inputs
    if overlap:
        if run > 0 and tl.program_id(0) == 0:
            prefetch(weight + (2 * split + tl.arange(0, 2)) * run, run * 2)
        gdc_wait()

    # The weight is the left operand, since the tensor cores want 64 rows there and only 8 on the right.
    sums = tl.zeros([width, height], tl.float32)
    for start in range(split * depth, inputs, tl.num_programs(1) * depth):
        at = tl.multiple_of(start, depth) + tl.arange(0, depth)[None, :]
        weights = tl.load(weight + at, at < inputs, 0.0)
        values = tl.load(x + row * inputs + at, (row < rows) & (at < inputs), 0.0)
        sums = tl.dot(weights, values.T, sums)
        if overlap and start >= signal:
            gdc_launch_dependents()

    if gated:
        gate, up = tl.split(sums.T.reshape(height, width // 2, 2))
        pair = tl.program_id(2) * (width // 2) + tl.arange(0, width // 2)
        inside = (row < rows) & (pair < outputs // 2)
        tl.store(output + row * (outputs // 2) + pair, gate * tl.sigmoid(gate) * up, inside)
    else:
        tl.store(output + (split * rows + row) * outputs + column, sums.T, (row < rows) & (column < outputs))
