"""Computes Mamba-2's scan over a forest. The plain version here is what the kernels must equal.

It is the delta rule without its triangular system. In the paper, queries, keys and values are C, B and x.
"""

import torch
from torch import Tensor

from slimerl.batching.chunks import Chunks, Stretches
from slimerl_megatron.layers.delta_rule import by_chunk, by_node
from slimerl_megatron.layers.mamba_kernels import FusedScan


def scan(
    *,
    query: Tensor,  # [nodes, groups, key_dim]
    key: Tensor,  # the same
    value: Tensor,  # [nodes, heads, value_dim]
    step: Tensor,  # [nodes, heads], in fp32: the time step, by which a value is written
    log_decay: Tensor,  # the same
    skip: Tensor,  # [heads], in fp32: how much of a value goes straight to the output
    order: Stretches[Tensor] | Chunks[Tensor],
) -> Tensor:
    """Return each node's output, as [nodes, heads, value_dim]."""
    if isinstance(order, Stretches):
        return FusedScan.apply(query, key, value, step, log_decay, skip, order)
    read = _plain_scan(query, key, value * step[..., None], log_decay, order)
    return (read + skip[:, None] * value).to(value.dtype)


def _plain_scan(
    query: Tensor, key: Tensor, written: Tensor, log_decay: Tensor, chunks: Chunks[Tensor]
) -> Tensor:
    """Compute all chunks at once, in fp32. Only the passing of states from level to level is sequential."""
    groups = key.shape[1]
    # Each of these is [chunks, groups, a group's heads or 1, CHUNK, size].
    query = by_chunk(query, chunks).unsqueeze(2)
    key = by_chunk(key, chunks).unsqueeze(2)
    written = by_chunk(written, chunks).unflatten(1, (groups, -1))
    decayed = by_chunk(log_decay[..., None], chunks).unflatten(1, (groups, -1)).cumsum(-2)
    between = (decayed - decayed.mT).tril().exp().tril()  # the decay from each token to each later one
    total = decayed[..., -1:, :]
    added = key.mT @ (written * (total - decayed).exp())

    state = torch.zeros_like(added[:1])
    starts = []  # for each level, the states that its chunks start from
    by_level = [x.split(chunks.levels) for x in (chunks.parents, added, total.exp())]
    for parents, level_added, kept in zip(*by_level, strict=True):
        start = state.index_select(0, parents)
        state = start * kept + level_added
        starts.append(start)

    output = query @ torch.cat(starts) * decayed.exp() + (query @ key.mT * between) @ written
    return by_node(output.flatten(1, 2), chunks)
