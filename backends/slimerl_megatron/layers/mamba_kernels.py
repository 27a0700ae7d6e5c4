"""Holds the kernels of Mamba-2's scan, forward and backward, over a forest of prefix trees.

Take a chunk of one head, with rows of queries q, keys k and values v, and the state S that it starts from.
Let b be the time steps, g the log of the decay since the chunk's start, and D[i, j] = exp(g[i] - g[j]) the
decay from token j to a token i that is not before it. Then:

    scores = q k' * D
    output = exp(g) q S + scores (b v) + skip v
    next S = exp(g[-1]) S + k' (exp(g[-1] - g) b v)

The trees are walked as in the delta rule's kernels. Many heads share a group's queries and keys, so one
program sums those gradients over the group. Nothing is added atomically. States and sums are in fp32.
In the backward kernels, a variable named `of_x` holds the gradient of x.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from slimerl.batching.chunks import Stretches
from slimerl_megatron.layers.chunk_tiles import (
    CHUNK,
    GRADIENT_COLUMNS,
    SIZE,
    SMALLEST_TILE,
    STATE_COLUMNS,
    WALK_STAGES,
    WARPS,
    chunk_rows,
    decay_between,
    load_tile,
    square_at,
    store_tile,
    stretch_span,
    sum_from_each,
    walk_grid,
)


class FusedScan(torch.autograd.Function):
    """Takes and returns what `scan` does."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        step: Tensor,
        log_decay: Tensor,
        skip: Tensor,
        stretches: Stretches[Tensor],
    ) -> Tensor:
        query = query.contiguous()
        key = key.contiguous()
        value = value.contiguous()
        step = step.contiguous()
        sizes = _sizes(key, value)
        chunks = len(stretches.first_nodes) - 1
        heads = value.shape[1]

        decayed = log_decay.new_empty(chunks, heads, CHUNK)
        scores = value.new_empty(chunks, heads, CHUNK, CHUNK)
        _scan_scores[(chunks * heads,)](
            query=query,
            key=key,
            log_decay=log_decay.contiguous(),
            first_nodes=stretches.first_nodes,
            decayed=decayed,
            scores=scores,
            **sizes,
        )

        states = value.new_empty(chunks, heads, sizes["key_block"], sizes["value_block"])
        output = torch.empty_like(value)
        _scan[walk_grid(stretches, states)](
            query=query,
            key=key,
            value=value,
            step=step,
            skip=skip,
            decayed=decayed,
            scores=scores,
            ends=log_decay.new_empty(len(stretches.parents), *states.shape[1:]),
            states=states,
            output=output,
            stages=WALK_STAGES,
            **vars(stretches),
            **sizes,
        )
        ctx.save_for_backward(query, key, value, step, skip, decayed, scores, states)
        ctx.stretches = stretches
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, step, skip, decayed, scores, states = ctx.saved_tensors
        stretches = ctx.stretches
        sizes = _sizes(key, value)
        nodes, heads, _ = value.shape
        groups = key.shape[1]
        chunks = len(states)
        shared = {
            "grad": grad.contiguous(),
            "query": query,
            "key": key,
            "value": value,
            "step": step,
            "decayed": decayed,
            **sizes,
        }

        # Several programs have a part in the gradient of a step, a decay or a skip. Each stores its part.
        grad_step = step.new_empty(nodes, heads, sizes["value_block"] // STATE_COLUMNS)
        grad_states = torch.empty_like(states)
        grad_value = torch.empty_like(value)
        _scan_back[walk_grid(stretches, states)](
            skip=skip,
            scores=scores,
            grad_ends=decayed.new_zeros(len(stretches.parents), *states.shape[1:]),
            grad_states=grad_states,
            grad_value=grad_value,
            grad_step=grad_step,
            stages=WALK_STAGES,
            **vars(stretches),
            **shared,
        )

        key_columns = min(GRADIENT_COLUMNS, sizes["key_block"])
        key_parts = sizes["key_block"] // key_columns
        grad_log_decay = step.new_empty(nodes, heads, key_parts + 1)
        grad_skip = step.new_empty(chunks, heads)
        shared |= {
            "first_nodes": stretches.first_nodes,
            "grad_qk": value.new_empty(chunks, groups, CHUNK, CHUNK),
            "grad_log_decay": grad_log_decay,
            "parts": key_parts,
            "num_stages": 1,
        }
        _scan_pair_gradients[(chunks * groups,)](grad_skip=grad_skip, **shared)

        grad_query = torch.empty_like(query)
        grad_key = torch.empty_like(key)
        _scan_key_gradients[(chunks * groups * key_parts,)](
            states=states,
            grad_states=grad_states,
            grad_query=grad_query,
            grad_key=grad_key,
            key_columns=key_columns,
            **shared,
        )
        sums = (grad_step.sum(2), grad_log_decay.sum(2), grad_skip.sum(0))
        return grad_query, grad_key, grad_value, *sums, None


def _sizes(key: Tensor, value: Tensor) -> dict[str, int]:
    """Return the sizes that each kernel is compiled for. None of them depends on the micro-batch."""
    _, groups, key_dim = key.shape
    _, heads, value_dim = value.shape
    return {
        "heads": heads,
        "groups": groups,
        "key_dim": key_dim,
        "value_dim": value_dim,
        "key_block": max(triton.next_power_of_2(key_dim), SMALLEST_TILE),
        "value_block": triton.cdiv(value_dim, STATE_COLUMNS) * STATE_COLUMNS,
        "columns": STATE_COLUMNS,
        "num_warps": WARPS,
    }


@triton.jit
def _scan_scores(
    query: tl.tensor,
    key: tl.tensor,
    log_decay: tl.tensor,
    first_nodes: tl.tensor,
    decayed: tl.tensor,  # [chunks, heads, CHUNK]: g
    scores: tl.tensor,
    heads: tl.constexpr,
    groups: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A program takes one chunk of one head, and stores all that needs no state."""
    slot = tl.program_id(0).to(tl.int64)
    head = tl.program_id(0) % heads
    group = head // (heads // groups)
    first, live = chunk_rows(first_nodes, tl.program_id(0) // heads)
    token = tl.arange(0, SIZE)
    key_at = tl.arange(0, key_block)
    q = load_tile(query, first, live, group, key_at, groups, key_dim)
    k = load_tile(key, first, live, group, key_at, groups, key_dim)
    g = tl.cumsum(tl.load(log_decay + (first + token) * heads + head, live, 0.0))
    tl.store(decayed + slot * SIZE + token, g)
    tl.store(square_at(scores, slot), tl.dot(q, tl.trans(k)) * decay_between(g))


@triton.jit
def _scan(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    step: tl.tensor,
    skip: tl.tensor,
    decayed: tl.tensor,
    scores: tl.tensor,
    first_stretches: tl.tensor,
    parents: tl.tensor,
    first_chunks: tl.tensor,
    first_nodes: tl.tensor,
    ends: tl.tensor,  # the state at the end of each stretch, in fp32, for its children
    states: tl.tensor,  # the state at the start of each chunk, for the backward pass
    output: tl.tensor,
    stages: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A program walks one tree, with some columns of one head's state."""
    parts: tl.constexpr = value_block // columns
    state_size: tl.constexpr = key_block * value_block
    tree = tl.program_id(0) // (parts * heads)
    head = tl.program_id(0) // parts % heads
    group = head // (heads // groups)
    token = tl.arange(0, SIZE)
    key_at = tl.arange(0, key_block)
    at = tl.program_id(0) % parts * columns + tl.arange(0, columns)
    in_state = key_at[:, None] * value_block + at[None, :]
    skipped = tl.load(skip + head)

    for stretch in range(tl.load(first_stretches + tree), tl.load(first_stretches + tree + 1)):
        first_chunk, start, length = stretch_span(first_chunks, first_nodes, stretch)
        parent = tl.load(parents + stretch)
        state = tl.load(ends + (parent * heads + head) * state_size + in_state, parent >= 0, 0.0)
        for chunk in tl.range(tl.cdiv(length, SIZE), num_stages=stages):
            slot = (first_chunk + chunk) * heads + head
            first = start + chunk * SIZE
            live = token < length - chunk * SIZE
            q = load_tile(query, first, live, group, key_at, groups, key_dim)
            k = load_tile(key, first, live, group, key_at, groups, key_dim)
            v = load_tile(value, first, live, head, at, heads, value_dim)
            b = tl.load(step + (first + token) * heads + head, live, 0.0)[:, None]
            g = tl.load(decayed + slot * SIZE + token)[:, None]
            last = tl.load(decayed + slot * SIZE + SIZE - 1)

            rounded = state.to(k.dtype)
            tl.store(states + slot * state_size + in_state, rounded)
            w = b * v
            state = tl.dot(tl.trans(k), (tl.exp(last - g) * w).to(k.dtype), state * tl.exp(last))
            read = tl.dot(tl.load(square_at(scores, slot)), w.to(k.dtype), tl.exp(g) * tl.dot(q, rounded))
            store_tile(output, read + skipped * v, first, live, head, at, heads, value_dim)
        tl.store(ends + (stretch * heads + head) * state_size + in_state, state)
        tl.debug_barrier()  # another thread of this program may load the state that was just stored


@triton.jit
def _scan_back(
    grad: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    step: tl.tensor,
    skip: tl.tensor,
    decayed: tl.tensor,
    scores: tl.tensor,
    first_stretches: tl.tensor,
    parents: tl.tensor,
    first_chunks: tl.tensor,
    first_nodes: tl.tensor,
    grad_ends: tl.tensor,  # the gradient of each stretch's last state: zeros, to which children add
    grad_states: tl.tensor,  # the gradient of the state at the end of each chunk
    grad_value: tl.tensor,
    grad_step: tl.tensor,  # [nodes, heads, parts]
    stages: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A program walks one tree in reverse, with some columns of the gradient of one head's state."""
    parts: tl.constexpr = value_block // columns
    state_size: tl.constexpr = key_block * value_block
    tree = tl.program_id(0) // (parts * heads)
    head = tl.program_id(0) // parts % heads
    group = head // (heads // groups)
    part = tl.program_id(0) % parts
    token = tl.arange(0, SIZE)
    key_at = tl.arange(0, key_block)
    at = part * columns + tl.arange(0, columns)
    in_state = key_at[:, None] * value_block + at[None, :]
    skipped = tl.load(skip + head)

    last_stretch = tl.load(first_stretches + tree + 1) - 1
    for stretches_done in range(last_stretch + 1 - tl.load(first_stretches + tree)):
        stretch = last_stretch - stretches_done
        first_chunk, start, length = stretch_span(first_chunks, first_nodes, stretch)
        chunks = tl.cdiv(length, SIZE)
        grad_state = tl.load(grad_ends + (stretch * heads + head) * state_size + in_state)
        for chunks_done in tl.range(chunks, num_stages=stages):
            chunk = chunks - 1 - chunks_done
            slot = (first_chunk + chunk) * heads + head
            first = start + chunk * SIZE
            live = token < length - chunk * SIZE
            gates = (first + token) * heads + head
            q = load_tile(query, first, live, group, key_at, groups, key_dim)
            k = load_tile(key, first, live, group, key_at, groups, key_dim)
            v = load_tile(value, first, live, head, at, heads, value_dim)
            upstream = load_tile(grad, first, live, head, at, heads, value_dim)
            b = tl.load(step + gates, live, 0.0)[:, None]
            g = tl.load(decayed + slot * SIZE + token)[:, None]
            last = tl.load(decayed + slot * SIZE + SIZE - 1)

            rounded = grad_state.to(k.dtype)
            tl.store(grad_states + slot * state_size + in_state, rounded)
            of_written = tl.exp(last - g) * tl.dot(k, rounded)
            of_written = tl.dot(tl.trans(tl.load(square_at(scores, slot))), upstream, of_written)
            grad_state = tl.dot(tl.trans(q), (tl.exp(g) * upstream).to(k.dtype), grad_state * tl.exp(last))
            of_value = b * of_written + skipped * upstream
            store_tile(grad_value, of_value, first, live, head, at, heads, value_dim)
            tl.store(grad_step + gates * parts + part, tl.sum(of_written * v, 1), live)
        parent = tl.load(parents + stretch)
        of_parent = grad_ends + (parent * heads + head) * state_size + in_state
        tl.store(of_parent, tl.load(of_parent, parent >= 0, 0.0) + grad_state, parent >= 0)
        tl.debug_barrier()  # another thread of this program may load the state that was just stored


@triton.jit
def _scan_pair_gradients(
    grad: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    step: tl.tensor,
    decayed: tl.tensor,
    first_nodes: tl.tensor,
    grad_qk: tl.tensor,  # [chunks, groups, CHUNK, CHUNK]
    grad_log_decay: tl.tensor,  # [nodes, heads, parts + 1]; this kernel writes the last part
    grad_skip: tl.tensor,  # [chunks, heads]
    parts: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A program takes one chunk of one group, and stores the gradient of q k'."""
    repeats: tl.constexpr = heads // groups
    chunk = (tl.program_id(0) // groups).to(tl.int64)
    group = tl.program_id(0) % groups
    first, live = chunk_rows(first_nodes, chunk)
    token = tl.arange(0, SIZE)
    key_at = tl.arange(0, key_block)
    q = load_tile(query, first, live, group, key_at, groups, key_dim)
    k = load_tile(key, first, live, group, key_at, groups, key_dim)
    qk_below = tl.where(token[:, None] > token[None, :], tl.dot(q, tl.trans(k)), 0.0)

    of_qk = tl.zeros([SIZE, SIZE], tl.float32)
    for head in range(group * repeats, (group + 1) * repeats):
        slot = chunk * heads + head
        gates = (first + token) * heads + head
        products = tl.zeros([SIZE, SIZE], tl.float32)  # of each output's gradient and each value
        for start in tl.static_range(0, value_block, columns):
            at = start + tl.arange(0, columns)
            upstream = load_tile(grad, first, live, head, at, heads, value_dim)
            v = load_tile(value, first, live, head, at, heads, value_dim)
            products = tl.dot(upstream, tl.trans(v), products)
        tl.store(grad_skip + slot, tl.sum(tl.where(token[:, None] == token[None, :], products, 0.0)))

        b = tl.load(step + gates, live, 0.0)
        by_this_head = products * b[None, :] * decay_between(tl.load(decayed + slot * SIZE + token))
        of_qk += by_this_head
        of_exponents = by_this_head * qk_below  # the exponents of D
        of_g = tl.sum(of_exponents, 1) - tl.sum(of_exponents, 0)
        tl.store(grad_log_decay + gates * (parts + 1) + parts, sum_from_each(of_g), live)
    tl.store(square_at(grad_qk, chunk * groups + group), of_qk)


@triton.jit
def _scan_key_gradients(
    grad: tl.tensor,
    grad_states: tl.tensor,
    grad_qk: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    step: tl.tensor,
    decayed: tl.tensor,
    states: tl.tensor,
    first_nodes: tl.tensor,
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    grad_log_decay: tl.tensor,
    parts: tl.constexpr,
    key_columns: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A program takes some columns of the queries and keys of one chunk of one group."""
    repeats: tl.constexpr = heads // groups
    chunk = (tl.program_id(0) // (parts * groups)).to(tl.int64)
    group = tl.program_id(0) // parts % groups
    part = tl.program_id(0) % parts
    first, live = chunk_rows(first_nodes, chunk)
    token = tl.arange(0, SIZE)
    key_at = part * key_columns + tl.arange(0, key_columns)
    q = load_tile(query, first, live, group, key_at, groups, key_dim)
    k = load_tile(key, first, live, group, key_at, groups, key_dim)
    of_qk = tl.load(square_at(grad_qk, chunk * groups + group))
    of_q = tl.dot(of_qk, k)
    of_k = tl.dot(tl.trans(of_qk), q)

    for head in range(group * repeats, (group + 1) * repeats):
        slot = chunk * heads + head
        # A query reads the state, and a key writes to the next state.
        by_reading = tl.zeros([SIZE, key_columns], tl.float32)
        by_writing = tl.zeros([SIZE, key_columns], tl.float32)
        by_keeping = tl.zeros([key_columns, columns], tl.float32)
        for start in range(0, value_block, columns):
            at = start + tl.arange(0, columns)
            in_state = slot * (key_block * value_block) + (key_at[:, None] * value_block + at[None, :])
            state = tl.load(states + in_state)
            grad_state = tl.load(grad_states + in_state)
            upstream = load_tile(grad, first, live, head, at, heads, value_dim)
            v = load_tile(value, first, live, head, at, heads, value_dim)
            by_reading = tl.dot(upstream, tl.trans(state), by_reading)
            by_writing = tl.dot(v, tl.trans(grad_state), by_writing)
            by_keeping += state.to(tl.float32) * grad_state

        gates = (first + token) * heads + head
        b = tl.load(step + gates, live, 0.0)
        g = tl.load(decayed + slot * SIZE + token)
        last = tl.load(decayed + slot * SIZE + SIZE - 1)
        by_reading *= tl.exp(g)[:, None]
        by_writing *= (b * tl.exp(last - g))[:, None]
        of_q += by_reading
        of_k += by_writing

        # A token's decay weakens what it and later tokens read, what earlier ones wrote, and the state.
        of_write = tl.sum(by_writing * k, 1)
        of_decay = sum_from_each(tl.sum(by_reading * q, 1))
        of_decay += tl.cumsum(of_write) - of_write
        of_decay += tl.exp(last) * tl.sum(by_keeping)
        tl.store(grad_log_decay + gates * (parts + 1) + part, of_decay, live)
    store_tile(grad_query, of_q, first, live, group, key_at, groups, key_dim)
    store_tile(grad_key, of_k, first, live, group, key_at, groups, key_dim)
