"""Computes attention over a forest of prefix trees: by cuDNN or flex attention on a GPU, by SDPA on a CPU.

Under context parallelism, a rank has the queries of its own nodes, and the keys and values of all nodes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from slimerl.batching.runs import copies_few_keys
from slimerl.batching.tree import Tree
from slimerl_megatron.device import fused, upload
from slimerl_megatron.layers.context_split import ContextSplit
from slimerl_megatron.layers.cudnn_attention import Runs, is_hopper

FLEX_BLOCK = 128
# Trees are padded to whole blocks, which the compiler cannot know. Saying so makes attention a third faster.
FLEX_OPTIONS: Any = {"IS_DIVISIBLE": True}
# torch gives every card of compute capability 8.x the A100's tiles, but most have far less shared memory.
A100_SHARED_MEMORY = 163 * 1024
SMALL_TILES = {
    "fwd_BLOCK_M": 64,
    "fwd_BLOCK_N": 64,
    "num_stages": 2,
    "bwd_BLOCK_M1": 32,
    "bwd_BLOCK_N1": 64,
    "bwd_BLOCK_M2": 64,
    "bwd_BLOCK_N2": 32,
}
# Heads above 128 are padded to 256, and with SMALL_TILES would need more than such a card's 99 KiB.
WIDE_HEAD = 128
SMALLEST_TILES = {
    "fwd_BLOCK_M": 64,
    "fwd_BLOCK_N": 32,
    "num_stages": 2,
    "bwd_BLOCK_M1": 32,
    "bwd_BLOCK_N1": 32,
    "bwd_BLOCK_M2": 32,
    "bwd_BLOCK_N2": 32,
}
# At heads above 256, torch's tiles fit no card. Eight warps keep a tile's sums in registers.
WIDEST_USUAL_HEAD = 256
HUGE_HEAD_TILES = SMALLEST_TILES | {"fwd_BLOCK_M": 32, "num_stages": 1, "num_warps": 8}
SMALLEST_HUGE_HEAD_TILES = dict.fromkeys(SMALLEST_TILES, 16) | {"num_stages": 1, "num_warps": 4}
SDPA_QUERIES = 256

type Attend = Callable[..., Tensor]  # takes queries, keys and values, each [tokens, heads, size], and `sinks`


@dataclass
class TreeParams(PackedSeqParams):
    """What the layers need to know of a micro-batch. Each layer gets this as packed_seq_params."""

    attend: Any = None  # an Attend for each window
    split: Any = None  # a ContextSplit
    rope: Any = None  # the cosines and the sines
    windowed_rope: Any = None  # those of the layers with a window, if they have their own
    recurrence: Any = None  # the Recurrence of a delta net
    routes: Any = None  # by layer, [this rank's tokens, top_k]: replayed if present, else recorded
    image_rows: Any = None  # the image tokens among those that this rank holds between the layers

    def rope_of(self, window: int | None) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines of a layer with this window."""
        return self.windowed_rope if window and self.windowed_rope else self.rope


def attention_over(
    tree: Tree, split: ContextSplit, window: int | None, cudnn: bool, device: torch.device
) -> Attend:
    """Return the fastest function that computes attention over this tree on this device."""
    if cudnn and not window and is_hopper(device) and copies_few_keys(tree, split.nodes):
        return Runs(tree, split.nodes, device)
    if device.type != "cuda":
        return _sdpa(tree, split, window, device)
    return _flex(tree, split, window, device)


def _sdpa(tree: Tree, split: ContextSplit, window: int | None, device: torch.device) -> Attend:
    """Attend with a few queries at a time, against only the keys that any of them sees."""
    nodes = np.arange(len(tree.ends))
    pieces = []
    for start in range(0, len(split.nodes), SDPA_QUERIES):
        queries = split.nodes[start : start + SDPA_QUERIES, None]
        keys = nodes[(nodes <= queries[-1]) & (tree.ends > queries[0])]
        visible = (keys <= queries) & (queries < tree.ends[keys])
        if window:
            visible &= tree.positions[queries] - tree.positions[keys] < window
        pieces.append((torch.from_numpy(keys), torch.from_numpy(visible)))

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        outputs = []
        for part, (keys, visible) in zip(query.split(SDPA_QUERIES), pieces, strict=True):
            q = _heads_first(part)
            k = _heads_first(key.index_select(0, keys))
            v = _heads_first(value.index_select(0, keys))
            mask = visible
            if sinks is not None:  # one more key and value, of zeros, whose logit is all in the mask
                k = pad(k, (0, 0, 0, 1))
                v = pad(v, (0, 0, 0, 1))
                logits = visible.to(q.dtype).log().expand(len(sinks), -1, -1)
                mask = torch.cat([logits, sinks[:, None, None].expand(-1, len(part), 1)], -1)
            outputs.append(_tokens_first(scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)))
        return torch.cat(outputs)

    return attend


def _flex(tree: Tree, split: ContextSplit, window: int | None, device: torch.device) -> Attend:
    tables = [upload(table, device) for table in block_tables(tree, split, window)]
    ends = upload(tree.ends.astype(np.int32), device)
    positions = upload(tree.positions.astype(np.int32), device)
    nodes = upload(split.nodes.astype(np.int32), device) if split.ranks > 1 else None
    for table in tables:
        torch._dynamo.maybe_mark_dynamic(table, list(range(2, table.ndim)))
    for column in (ends, positions):
        torch._dynamo.maybe_mark_dynamic(column, 0)
    card: Any = torch.cuda.get_device_properties(device)

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        head_dim = max(key.shape[-1], value.shape[-1])
        return _flex_kernel(
            query,
            key,
            value,
            tables=tables,
            ends=ends,
            positions=positions,
            nodes=nodes,
            window=window,
            options=flex_options(card.shared_memory_per_block_optin, head_dim),
            sinks=sinks,
        )

    return attend


def flex_options(shared_memory: int, head_dim: int) -> dict[str, Any]:
    """Return the kernels' options, with tiles that fit a card's shared memory at this size of head."""
    is_large = shared_memory >= A100_SHARED_MEMORY
    if head_dim > WIDEST_USUAL_HEAD:
        return FLEX_OPTIONS | (HUGE_HEAD_TILES if is_large else SMALLEST_HUGE_HEAD_TILES)
    if is_large:
        return FLEX_OPTIONS
    if head_dim <= WIDE_HEAD:
        return FLEX_OPTIONS | SMALL_TILES
    return FLEX_OPTIONS | SMALLEST_TILES


@fused
def _flex_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    tables: list[Tensor],
    ends: Tensor,
    positions: Tensor,
    nodes: Tensor | None,
    window: int | None,
    options: Any,
    sinks: Tensor | None = None,
) -> Tensor:
    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if nodes is not None:  # from a CP rank's numbering of the queries to the tree's
            q = nodes[q]
        seen = (k <= q) & (q < ends[k])
        return seen & (positions[q] - positions[k] < window) if window else seen

    mask = BlockMask((len(query), len(key)), *tables, (FLEX_BLOCK, FLEX_BLOCK), visible)  # type: ignore[call-arg,arg-type]
    q = _heads_first(query)
    k = _heads_first(key)
    v = _heads_first(value)
    wanted = None if sinks is None else AuxRequest(lse=True)
    result: Any = flex_attention(
        q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options, return_aux=wanted
    )
    if sinks is None:
        return _tokens_first(result)
    output, aux = result
    kept = (aux.lse - sinks[:, None]).sigmoid()  # a sink is one more logit in the softmax
    return _tokens_first((output * kept[..., None]).to(query.dtype))


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _tokens_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)


def block_tables(tree: Tree, split: ContextSplit, window: int | None) -> list[np.ndarray]:
    """Return BlockMask's tables: counts and indices of partly and fully visible blocks, by query and key."""
    ends = tree.ends.reshape(-1, FLEX_BLOCK)
    positions = tree.positions.reshape(-1, FLEX_BLOCK)
    keys = np.arange(len(ends))
    queries = split.nodes[::FLEX_BLOCK, None] // FLEX_BLOCK
    some = (keys <= queries) & (ends.max(1) > queries * FLEX_BLOCK)
    full = (keys < queries) & (ends.min(1) >= (queries + 1) * FLEX_BLOCK)
    if window:
        some &= positions.min(1)[queries] - positions.max(1) < window
        full &= positions.max(1)[queries] - positions.min(1) < window
    partly = some & ~full
    tables = []
    for blocks in (partly, full, partly.T, full.T):
        tables += [blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")]
    return [np.ascontiguousarray(table, np.int32)[None, None] for table in tables]
