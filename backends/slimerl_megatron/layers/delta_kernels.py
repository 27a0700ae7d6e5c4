"""Holds the gated delta rule's kernels, forward and backward, over a forest of prefix trees.

Take a chunk of one head, with rows of queries q, keys k and values v, and the state S that it starts from.
Let b be the strengths, g the log of the decay since the chunk's start, and D[i, j] = exp(g[i] - g[j]) the
decay from token j to a token i that is not before it. Then:

    inverse = (1 + the part below the diagonal of b k k' * D) ^ -1
    scores  = q k' * D
    wanted  = b (v - exp(g) k S)
    written = inverse wanted
    output  = exp(g) q S + scores written
    next S  = exp(g[-1]) S + k' (exp(g[-1] - g) written)

`inverse` and `scores` need no state, so all chunks compute them at once. One program then walks a whole tree,
depth first, with some columns of one head's state in registers. The backward pass walks it in reverse.
Nothing is added atomically, so results repeat exactly. States and sums are in fp32.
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

DOUBLINGS = tl.constexpr(CHUNK.bit_length() - 1)


class FusedDeltaRule(torch.autograd.Function):
    """Takes and returns what `delta_rule` does."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        strength: Tensor,
        log_decay: Tensor,
        stretches: Stretches[Tensor],
    ) -> Tensor:
        query = query.contiguous()
        key = key.contiguous()
        value = value.contiguous()
        strength = strength.contiguous()
        log_decay = log_decay.contiguous()
        sizes = _sizes(key, value)
        chunks = len(stretches.first_nodes) - 1
        heads = value.shape[1]

        decayed = log_decay.new_empty(chunks, heads, CHUNK)
        inverse = value.new_empty(chunks, heads, CHUNK, CHUNK)
        scores = torch.empty_like(inverse)
        _within_chunks[(chunks * heads,)](
            query=query,
            key=key,
            strength=strength,
            log_decay=log_decay,
            first_nodes=stretches.first_nodes,
            decayed=decayed,
            inverse=inverse,
            scores=scores,
            **sizes,
        )

        states = value.new_empty(chunks, heads, sizes["key_block"], sizes["value_block"])
        written = torch.empty_like(value)
        output = torch.empty_like(value)
        _walk[walk_grid(stretches, states)](
            query=query,
            key=key,
            value=value,
            strength=strength,
            decayed=decayed,
            inverse=inverse,
            scores=scores,
            ends=log_decay.new_empty(len(stretches.parents), *states.shape[1:]),
            states=states,
            written=written,
            output=output,
            columns=STATE_COLUMNS,
            stages=WALK_STAGES,
            **vars(stretches),
            **sizes,
        )
        ctx.save_for_backward(query, key, value, strength, decayed, inverse, scores, states, written)
        ctx.stretches = stretches
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, strength, decayed, inverse, scores, states, written = ctx.saved_tensors
        stretches = ctx.stretches
        sizes = _sizes(key, value)
        nodes, heads, _ = value.shape
        chunks = len(states)
        grad = grad.contiguous()

        grad_states = torch.empty_like(states)
        grad_wanted = torch.empty_like(value)
        grad_value = torch.empty_like(value)
        _walk_back[walk_grid(stretches, states)](
            grad=grad,
            query=query,
            key=key,
            strength=strength,
            decayed=decayed,
            inverse=inverse,
            scores=scores,
            grad_ends=decayed.new_zeros(len(stretches.parents), *states.shape[1:]),
            grad_states=grad_states,
            grad_wanted=grad_wanted,
            grad_value=grad_value,
            columns=STATE_COLUMNS,
            stages=WALK_STAGES,
            **vars(stretches),
            **sizes,
        )

        # Several programs have a share in the gradient of a strength or a decay. Each stores its share.
        key_columns = min(GRADIENT_COLUMNS, sizes["key_block"])
        key_parts = sizes["key_block"] // key_columns
        grad_strength = strength.new_empty(nodes, heads, key_parts + 1)
        grad_log_decay = torch.empty_like(grad_strength)
        shared = {
            "grad": grad,
            "grad_wanted": grad_wanted,
            "key": key,
            "strength": strength,
            "decayed": decayed,
            "written": written,
            "first_nodes": stretches.first_nodes,
            "grad_qk": torch.empty_like(scores),
            "grad_kk": torch.empty_like(scores),
            "grad_strength": grad_strength,
            "grad_log_decay": grad_log_decay,
            "parts": key_parts,
        }
        _pair_gradients[(chunks * heads,)](value=value, scores=scores, **shared, **sizes)

        grad_query = query.new_empty(nodes, heads, query.shape[2])
        grad_key = torch.empty_like(grad_query)
        _key_gradients[(chunks * heads * key_parts,)](
            query=query,
            states=states,
            grad_states=grad_states,
            grad_query=grad_query,
            grad_key=grad_key,
            columns=key_columns,
            step=STATE_COLUMNS,
            num_stages=2,
            **shared,
            **sizes,
        )
        if sizes["repeats"] > 1:
            grad_query = grad_query.unflatten(1, (-1, sizes["repeats"])).sum(2)
            grad_key = grad_key.unflatten(1, (-1, sizes["repeats"])).sum(2)
        return grad_query, grad_key, grad_value, grad_strength.sum(2), grad_log_decay.sum(2), None


def _sizes(key: Tensor, value: Tensor) -> dict[str, int]:
    """Return the sizes that each kernel is compiled for. None of them depends on the micro-batch."""
    _, key_heads, key_dim = key.shape
    _, heads, value_dim = value.shape
    return {
        "heads": heads,
        "repeats": heads // key_heads,  # value heads for each key head
        "key_dim": key_dim,
        "value_dim": value_dim,
        "key_block": max(triton.next_power_of_2(key_dim), SMALLEST_TILE),
        "value_block": max(triton.next_power_of_2(value_dim), STATE_COLUMNS),
        "num_warps": WARPS,
    }


@triton.jit
def _within_chunks(
    query: tl.tensor,
    key: tl.tensor,
    strength: tl.tensor,
    log_decay: tl.tensor,
    first_nodes: tl.tensor,
    decayed: tl.tensor,  # [chunks, heads, CHUNK]: g
    inverse: tl.tensor,
    scores: tl.tensor,
    heads: tl.constexpr,
    repeats: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    """A program takes one chunk of one head, and stores all that needs no state."""
    slot = tl.program_id(0).to(tl.int64)
    head = tl.program_id(0) % heads
    first, live = chunk_rows(first_nodes, tl.program_id(0) // heads)
    token = tl.arange(0, SIZE)
    key_at = tl.arange(0, key_block)
    q = load_tile(query, first, live, head // repeats, key_at, heads // repeats, key_dim)
    k = load_tile(key, first, live, head // repeats, key_at, heads // repeats, key_dim)
    b = tl.load(strength + (first + token) * heads + head, live, 0.0)
    g = tl.cumsum(tl.load(log_decay + (first + token) * heads + head, live, 0.0))
    tl.store(decayed + slot * SIZE + token, g)

    between = decay_between(g)
    tl.store(square_at(scores, slot), tl.dot(q, tl.trans(k)) * between)
    system = b[:, None] * tl.dot(k, tl.trans(k)) * between

    # Invert the blocks on the diagonal, doubling their size: [[A, 0], [C, B]] gets -B^-1 C A^-1 for C.
    # Row i and column j meet in the C of a block of 2 x 2^n if n is the highest bit in which they differ.
    differing = token[:, None] ^ token[None, :]
    inverted = tl.where(differing == 0, 1.0, tl.where(differing == 1, -system, 0.0))
    for bit in range(1, DOUBLINGS):
        corners = tl.where(differing >> bit == 1, system, 0.0)
        inverted -= tl.dot(tl.dot(inverted, corners), inverted)
    tl.store(square_at(inverse, slot), inverted)


@triton.jit
def _walk(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    strength: tl.tensor,
    decayed: tl.tensor,
    inverse: tl.tensor,
    scores: tl.tensor,
    first_stretches: tl.tensor,
    parents: tl.tensor,
    first_chunks: tl.tensor,
    first_nodes: tl.tensor,
    ends: tl.tensor,  # the state at the end of each stretch, in fp32, for its children
    states: tl.tensor,  # the state at the start of each chunk, for the backward pass
    written: tl.tensor,
    output: tl.tensor,
    columns: tl.constexpr,
    stages: tl.constexpr,
    heads: tl.constexpr,
    repeats: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    parts: tl.constexpr = value_block // columns
    state_size: tl.constexpr = key_block * value_block
    tree = tl.program_id(0) // (parts * heads)
    head = tl.program_id(0) // parts % heads
    token = tl.arange(0, SIZE)
    key_at = tl.arange(0, key_block)
    at = tl.program_id(0) % parts * columns + tl.arange(0, columns)
    in_state = key_at[:, None] * value_block + at[None, :]

    for stretch in range(tl.load(first_stretches + tree), tl.load(first_stretches + tree + 1)):
        first_chunk, start, length = stretch_span(first_chunks, first_nodes, stretch)
        parent = tl.load(parents + stretch)
        state = tl.load(ends + (parent * heads + head) * state_size + in_state, parent >= 0, 0.0)
        for chunk in tl.range(tl.cdiv(length, SIZE), num_stages=stages):
            slot = (first_chunk + chunk) * heads + head
            first = start + chunk * SIZE
            live = token < length - chunk * SIZE
            q = load_tile(query, first, live, head // repeats, key_at, heads // repeats, key_dim)
            k = load_tile(key, first, live, head // repeats, key_at, heads // repeats, key_dim)
            v = load_tile(value, first, live, head, at, heads, value_dim)
            b = tl.load(strength + (first + token) * heads + head, live, 0.0)[:, None]
            g = tl.load(decayed + slot * SIZE + token)[:, None]
            last = tl.load(decayed + slot * SIZE + SIZE - 1)

            rounded = state.to(k.dtype)
            tl.store(states + slot * state_size + in_state, rounded)
            wanted = b * (v - tl.exp(g) * tl.dot(k, rounded))
            w = tl.dot(tl.load(square_at(inverse, slot)), wanted.to(k.dtype))
            state = tl.dot(tl.trans(k), (tl.exp(last - g) * w).to(k.dtype), state * tl.exp(last))
            read = tl.dot(tl.load(square_at(scores, slot)), w.to(k.dtype), tl.exp(g) * tl.dot(q, rounded))
            store_tile(written, w, first, live, head, at, heads, value_dim)
            store_tile(output, read, first, live, head, at, heads, value_dim)
        tl.store(ends + (stretch * heads + head) * state_size + in_state, state)
        tl.debug_barrier()  # another thread of this program may load the state that was just stored


@triton.jit
def _walk_back(
    grad: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    strength: tl.tensor,
    decayed: tl.tensor,
    inverse: tl.tensor,
    scores: tl.tensor,
    first_stretches: tl.tensor,
    parents: tl.tensor,
    first_chunks: tl.tensor,
    first_nodes: tl.tensor,
    grad_ends: tl.tensor,  # the gradient of each stretch's last state: zeros, to which children add
    grad_states: tl.tensor,  # the gradient of the state at the end of each chunk
    grad_wanted: tl.tensor,
    grad_value: tl.tensor,
    columns: tl.constexpr,
    stages: tl.constexpr,
    heads: tl.constexpr,
    repeats: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    parts: tl.constexpr = value_block // columns
    state_size: tl.constexpr = key_block * value_block
    tree = tl.program_id(0) // (parts * heads)
    head = tl.program_id(0) // parts % heads
    token = tl.arange(0, SIZE)
    key_at = tl.arange(0, key_block)
    at = tl.program_id(0) % parts * columns + tl.arange(0, columns)
    in_state = key_at[:, None] * value_block + at[None, :]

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
            q = load_tile(query, first, live, head // repeats, key_at, heads // repeats, key_dim)
            k = load_tile(key, first, live, head // repeats, key_at, heads // repeats, key_dim)
            upstream = load_tile(grad, first, live, head, at, heads, value_dim)
            b = tl.load(strength + (first + token) * heads + head, live, 0.0)[:, None]
            g = tl.load(decayed + slot * SIZE + token)[:, None]
            last = tl.load(decayed + slot * SIZE + SIZE - 1)

            rounded = grad_state.to(k.dtype)
            tl.store(grad_states + slot * state_size + in_state, rounded)
            of_written = tl.exp(last - g) * tl.dot(k, rounded)
            of_written = tl.dot(tl.trans(tl.load(square_at(scores, slot))), upstream, of_written)
            of_wanted = tl.dot(tl.trans(tl.load(square_at(inverse, slot))), of_written.to(k.dtype))
            grad_state = tl.dot(tl.trans(q), (tl.exp(g) * upstream).to(k.dtype), grad_state * tl.exp(last))
            grad_state = tl.dot(tl.trans(k), (-tl.exp(g) * b * of_wanted).to(k.dtype), grad_state)
            store_tile(grad_wanted, of_wanted, first, live, head, at, heads, value_dim)
            store_tile(grad_value, b * of_wanted, first, live, head, at, heads, value_dim)
        parent = tl.load(parents + stretch)
        of_parent = grad_ends + (parent * heads + head) * state_size + in_state
        tl.store(of_parent, tl.load(of_parent, parent >= 0, 0.0) + grad_state, parent >= 0)
        tl.debug_barrier()  # another thread of this program may load the state that was just stored


@triton.jit
def _pair_gradients(
    grad: tl.tensor,
    grad_wanted: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    strength: tl.tensor,
    decayed: tl.tensor,
    scores: tl.tensor,
    written: tl.tensor,
    first_nodes: tl.tensor,
    grad_qk: tl.tensor,
    grad_kk: tl.tensor,
    grad_strength: tl.tensor,  # [nodes, heads, parts + 1]; this kernel writes the last share
    grad_log_decay: tl.tensor,  # the same
    parts: tl.constexpr,
    heads: tl.constexpr,
    repeats: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    """A program takes one chunk of one head, and stores the gradients of q k' and of k k'."""
    slot = tl.program_id(0).to(tl.int64)
    head = tl.program_id(0) % heads
    first, live = chunk_rows(first_nodes, tl.program_id(0) // heads)
    token = tl.arange(0, SIZE)
    at = tl.arange(0, value_block)
    below = token[:, None] > token[None, :]
    gates = (first + token) * heads + head
    b = tl.load(strength + gates, live, 0.0)[:, None]
    between = decay_between(tl.load(decayed + slot * SIZE + token))
    w = load_tile(written, first, live, head, at, heads, value_dim)

    of_scores = tl.dot(load_tile(grad, first, live, head, at, heads, value_dim), tl.trans(w))
    tl.store(square_at(grad_qk, slot), of_scores * between)
    of_exponents = tl.where(below, of_scores * tl.load(square_at(scores, slot)), 0.0)  # the exponents of D

    of_wanted = load_tile(grad_wanted, first, live, head, at, heads, value_dim)
    of_system = tl.where(below, -tl.dot(of_wanted, tl.trans(w)) * between, 0.0)
    tl.store(square_at(grad_kk, slot), b * of_system)
    k = load_tile(key, first, live, head // repeats, tl.arange(0, key_block), heads // repeats, key_dim)
    through_system = of_system * tl.dot(k, tl.trans(k))
    of_exponents += b * through_system

    v = load_tile(value, first, live, head, at, heads, value_dim)
    of_b = tl.sum(through_system, 1) + tl.sum(of_wanted.to(tl.float32) * v, 1)
    of_g = tl.sum(of_exponents, 1) - tl.sum(of_exponents, 0)
    tl.store(grad_strength + gates * (parts + 1) + parts, of_b, live)
    tl.store(grad_log_decay + gates * (parts + 1) + parts, sum_from_each(of_g), live)


@triton.jit
def _key_gradients(
    grad: tl.tensor,
    grad_wanted: tl.tensor,
    grad_states: tl.tensor,
    grad_qk: tl.tensor,
    grad_kk: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    strength: tl.tensor,
    decayed: tl.tensor,
    states: tl.tensor,
    written: tl.tensor,
    first_nodes: tl.tensor,
    grad_query: tl.tensor,  # [nodes, value heads, key_dim]
    grad_key: tl.tensor,  # the same
    grad_strength: tl.tensor,
    grad_log_decay: tl.tensor,
    parts: tl.constexpr,
    columns: tl.constexpr,
    step: tl.constexpr,
    heads: tl.constexpr,
    repeats: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    """A program takes some columns of the queries and keys of one chunk of one head."""
    part = tl.program_id(0) % parts
    slot = (tl.program_id(0) // parts).to(tl.int64)
    head = tl.program_id(0) // parts % heads
    first, live = chunk_rows(first_nodes, tl.program_id(0) // (parts * heads))
    token = tl.arange(0, SIZE)
    key_at = part * columns + tl.arange(0, columns)

    # A query reads the state. A key recalls from the state, and writes to the next state.
    by_reading = tl.zeros([SIZE, columns], tl.float32)
    by_recalling = tl.zeros([SIZE, columns], tl.float32)
    by_writing = tl.zeros([SIZE, columns], tl.float32)
    by_keeping = tl.zeros([columns, step], tl.float32)
    for start in range(0, value_block, step):
        at = start + tl.arange(0, step)
        in_state = slot * (key_block * value_block) + (key_at[:, None] * value_block + at[None, :])
        state = tl.load(states + in_state)
        grad_state = tl.load(grad_states + in_state)
        upstream = load_tile(grad, first, live, head, at, heads, value_dim)
        of_wanted = load_tile(grad_wanted, first, live, head, at, heads, value_dim)
        w = load_tile(written, first, live, head, at, heads, value_dim)
        by_reading = tl.dot(upstream, tl.trans(state), by_reading)
        by_recalling = tl.dot(of_wanted, tl.trans(state), by_recalling)
        by_writing = tl.dot(w, tl.trans(grad_state), by_writing)
        by_keeping += state.to(tl.float32) * grad_state

    gates = (first + token) * heads + head
    b = tl.load(strength + gates, live, 0.0)
    g = tl.load(decayed + slot * SIZE + token)
    last = tl.load(decayed + slot * SIZE + SIZE - 1)
    by_reading *= tl.exp(g)[:, None]
    by_recalling *= -tl.exp(g)[:, None]
    by_writing *= tl.exp(last - g)[:, None]

    q = load_tile(query, first, live, head // repeats, key_at, heads // repeats, key_dim)
    k = load_tile(key, first, live, head // repeats, key_at, heads // repeats, key_dim)
    of_b = tl.sum(by_recalling * k, 1)
    of_write = tl.sum(by_writing * k, 1)
    # A token's decay weakens what it and later tokens read, what earlier ones wrote, and the state itself.
    of_decay = sum_from_each(tl.sum(by_reading * q, 1) + b * of_b)
    of_decay += tl.cumsum(of_write) - of_write
    of_decay += tl.exp(last) * tl.sum(by_keeping)
    tl.store(grad_strength + gates * (parts + 1) + part, of_b, live)
    tl.store(grad_log_decay + gates * (parts + 1) + part, of_decay, live)

    of_qk = tl.load(square_at(grad_qk, slot))
    of_kk = tl.load(square_at(grad_kk, slot))
    of_q = tl.dot(of_qk, k, by_reading)
    of_k = tl.dot(tl.trans(of_qk), q, b[:, None] * by_recalling + by_writing)
    of_k = tl.dot(of_kk, k, of_k)
    of_k = tl.dot(tl.trans(of_kk), k, of_k)
    store_tile(grad_query, of_q, first, live, head, key_at, heads, key_dim)
    store_tile(grad_key, of_k, first, live, head, key_at, heads, key_dim)
