"""Holds what the kernels of the delta rule and of Mamba-2 share: their sizes, and how they reach a chunk."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from slimerl.batching.chunks import Stretches

CHUNK = 64
SMALLEST_TILE = 16  # the smallest side of a tile that Triton multiplies
STATE_COLUMNS = 32  # the columns of a state that one program of a walk holds
# Triton 3.6 is known to miscompile some tilings of such kernels on Hopper, and one with 64 gradient columns
# crashed there. After a change to any of these sizes, run tests/gpu/test_kernels.py.
GRADIENT_COLUMNS = 32  # the key columns that one program of `_key_gradients` takes
WALK_STAGES = 2  # a walk loads the next chunk while it computes. More stages would not fit a small card
WARPS = 4

# A kernel can read only those globals that are marked as constant.
SIZE = tl.constexpr(CHUNK)


def walk_grid(stretches: Stretches[Tensor], states: Tensor) -> tuple[int]:
    """Give a program to each tree, head and part of the state's columns."""
    trees = len(stretches.first_stretches) - 1
    _, heads, _, value_block = states.shape
    return (trees * heads * value_block // STATE_COLUMNS,)


@triton.jit
def _rows(
    x: tl.tensor, first: tl.tensor, head: tl.tensor, at: tl.tensor, heads: tl.constexpr, dim: tl.constexpr
) -> tl.tensor:
    """Return pointers to the columns `at` of a chunk of one head, in a tensor of [nodes, heads, dim]."""
    return x + (first * heads + head) * dim + (tl.arange(0, SIZE)[:, None] * (heads * dim) + at[None, :])


@triton.jit
def load_tile(
    x: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    at: tl.tensor,
    heads: tl.constexpr,
    dim: tl.constexpr,
) -> tl.tensor:
    """Load a tile at `_rows`. A short chunk is filled with zeros, which leave a state as it is."""
    return tl.load(_rows(x, first, head, at, heads, dim), live[:, None] & (at < dim)[None, :], 0.0)


@triton.jit
def store_tile(
    x: tl.tensor,
    tile: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    at: tl.tensor,
    heads: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    tl.store(_rows(x, first, head, at, heads, dim), tile, live[:, None] & (at < dim)[None, :])


@triton.jit
def square_at(x: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Return pointers to one matrix of [chunks x heads, CHUNK, CHUNK]."""
    token = tl.arange(0, SIZE)
    return x + slot * (SIZE * SIZE) + (token[:, None] * SIZE + token[None, :])


@triton.jit
def chunk_rows(first_nodes: tl.tensor, chunk: tl.tensor) -> Any:
    """Return a chunk's first node, and which of its rows are nodes."""
    first = tl.load(first_nodes + chunk)
    length = (tl.load(first_nodes + chunk + 1) - first).to(tl.int32)
    return first, tl.arange(0, SIZE) < length


@triton.jit
def stretch_span(first_chunks: tl.tensor, first_nodes: tl.tensor, stretch: tl.tensor) -> Any:
    """Return a stretch's first chunk, its first node, and its number of nodes."""
    first_chunk = tl.load(first_chunks + stretch)
    start = tl.load(first_nodes + first_chunk)
    end = tl.load(first_nodes + tl.load(first_chunks + stretch + 1))
    return first_chunk, start, (end - start).to(tl.int32)


@triton.jit
def decay_between(g: tl.tensor) -> tl.tensor:
    """Return exp(g[i] - g[j]). Above the diagonal, where the exponent would overflow, it is zero."""
    token = tl.arange(0, SIZE)
    return tl.exp(tl.where(token[:, None] >= token[None, :], g[:, None] - g[None, :], -float("inf")))


@triton.jit
def sum_from_each(x: tl.tensor) -> tl.tensor:
    """Return the sum from each entry to the last, which is the gradient of a cumulative sum."""
    return tl.sum(x) - tl.cumsum(x) + x
