"""Computes the gated delta rule over a forest. The plain version here is what the kernels must equal."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from slimerl.batching.chunks import Chunks, Stretches
from slimerl_megatron.layers.delta_kernels import FusedDeltaRule


def delta_rule(
    *,
    query: Tensor,  # [nodes, key heads, key_dim]
    key: Tensor,  # the same
    value: Tensor,  # [nodes, heads, value_dim]
    strength: Tensor,  # [nodes, heads], in fp32
    log_decay: Tensor,  # the same
    order: Stretches[Tensor] | Chunks[Tensor],
) -> Tensor:
    """Return what each node reads from its state, as [nodes, heads, value_dim]."""
    if isinstance(order, Stretches):
        return FusedDeltaRule.apply(query, key, value, strength, log_decay, order)
    return _plain_rule(query, key, value, strength, log_decay, order).to(value.dtype)


def _plain_rule(
    query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor, chunks: Chunks[Tensor]
) -> Tensor:
    """Compute all chunks at once, in fp32. Only the passing of states from level to level is sequential."""
    repeats = value.shape[1] // key.shape[1]
    query = by_chunk(query.repeat_interleave(repeats, 1), chunks)
    key = by_chunk(key.repeat_interleave(repeats, 1), chunks)
    value = by_chunk(value, chunks)
    strength = by_chunk(strength[..., None], chunks)
    decayed = by_chunk(log_decay[..., None], chunks).cumsum(2)  # the log of the decay since the chunk began
    between = (decayed - decayed.mT).tril().exp().tril()  # the decay from each token to each later one

    # What a token writes depends on what the earlier ones of its chunk wrote: a triangular system.
    system = (strength * key) @ key.mT * between
    wanted = strength * torch.cat([value, key * decayed.exp()], -1)
    solved = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    fresh, recalled = solved.tensor_split([value.shape[-1]], -1)
    total = decayed[:, :, -1:]

    state = key.new_zeros(1, key.shape[1], key.shape[-1], value.shape[-1])
    starts = []  # for each level, the states that its chunks start from
    writes = []
    keys_at_end = (key * (total - decayed).exp()).mT
    by_level = [x.split(chunks.levels) for x in (chunks.parents, fresh, recalled, keys_at_end, total.exp())]
    for parents, level_fresh, level_recalled, level_keys, kept in zip(*by_level, strict=True):
        start = state.index_select(0, parents)
        written = level_fresh - level_recalled @ start
        state = start * kept + level_keys @ written
        starts.append(start)
        writes.append(written)

    output = (query * decayed.exp()) @ torch.cat(starts) + (query @ key.mT * between) @ torch.cat(writes)
    return by_node(output, chunks)


def by_chunk(x: Tensor, chunks: Chunks[Tensor]) -> Tensor:
    """Return x as [chunks, heads, CHUNK, size] in fp32, padded with zeros, which leave a state as it is."""
    rows = _with_zero_row(x.float()).index_select(0, chunks.nodes.flatten())
    return rows.unflatten(0, chunks.nodes.shape).transpose(1, 2)


def by_node(x: Tensor, chunks: Chunks[Tensor]) -> Tensor:
    """Turn [chunks, heads, CHUNK, size] back into [nodes, heads, size]."""
    return _with_zero_row(x.transpose(1, 2).flatten(0, 1)).index_select(0, chunks.places)


def _with_zero_row(x: Tensor) -> Tensor:
    """Append zeros to [rows, heads, size], for the indices of padding to point at."""
    return pad(x, (0, 0, 0, 0, 0, 1))
