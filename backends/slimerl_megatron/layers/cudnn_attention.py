"""Attention over a forest of prefix trees by cuDNN, whose kernels are the fastest on Hopper.

The nodes up to each leaf are one run of queries, and the keys of the leaf's whole path are gathered for it.
A causal mask that ends at the last key then gives each query exactly its ancestors.
"""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from slimerl.batching.tree import Tree, leaf_paths
from slimerl_megatron.device import upload

HOPPER = (9, 0)
MOST_KEYS = 2  # for each node. With more sharing, flex attention is faster, since it copies no key
# cuDNN plans anew for each size, so sizes are rounded up.
FEWEST_RUNS, SHORTEST, FEWEST_TOKENS = 32, 2048, 8192


class Runs:
    """A tree as cuDNN takes it. Calling it attends."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        paths = leaf_paths(tree)
        ends, keys = np.array([path[-1] + 1 for path in paths]), np.array([len(path) for path in paths])
        self.nodes, self.keys, self.device = len(tree.ends), int(keys.sum()), device
        runs = _rounded(len(paths), FEWEST_RUNS)
        self.sizes = runs, _rounded(keys.max(), SHORTEST), _rounded(self.keys, FEWEST_TOKENS)
        lengths = np.pad([np.diff(ends, prepend=0), keys], ((0, 0), (0, runs - len(paths))))
        starts = np.pad(lengths.cumsum(1), ((0, 0), (1, 0)))
        self.lengths = [upload(each.astype(np.int32), device) for each in lengths]
        self.offsets = functools.cache(lambda side, width: upload(starts[side] * width, device))
        self.gathered = None
        if self.keys > self.nodes:
            self.gathered = upload(np.concatenate(paths), device)
            first, last = (np.searchsorted(ends, x, "right") for x in (np.arange(self.nodes), tree.ends - 1))
            positions = np.arange(self.nodes) - (ends - keys)[first]
            self.copies = upload(np.stack([first, last, positions], 1), device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: None = None) -> Tensor:
        return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), self)

    def gather(self, x: Tensor) -> Tensor:
        return x if self.gathered is None else x.index_select(0, self.gathered)

    def sum_copies(self, grad: Tensor) -> Tensor:
        if self.gathered is None:
            return grad
        total, width = grad.new_empty(self.nodes, *grad.shape[1:]), grad[0].numel()
        _sum_copies[self.nodes, triton.cdiv(width, 1024)](
            grad, total, self.copies, self.offsets(1, 1), width, 1024
        )
        return total

    def execute(self, **tensors: Tensor) -> None:
        """The backward pass if they include gradients."""
        (_, heads, dim), kv_heads = tensors["q"].shape, tensors["k"].shape[1]
        graph, inputs = _graph(heads, kv_heads, dim, *self.sizes, "dO" in tensors)
        tensors |= {"seq_len_q": self.lengths[0], "seq_len_kv": self.lengths[1]}
        tensors |= {"q_offsets": self.offsets(0, heads * dim), "kv_offsets": self.offsets(1, kv_heads * dim)}
        tensors["stats_offsets"] = self.offsets(0, heads)
        workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=self.device)
        graph.execute({uid: tensors[name].data_ptr() for name, uid in inputs.items()}, workspace, _handle())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: Runs) -> Tensor:
        o, stats = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        runs.execute(q=q, k=runs.gather(k), v=runs.gather(v), o=o, stats=stats)
        ctx.save_for_backward(q, k, v, o, stats)
        ctx.runs = runs
        return o

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        (q, k, v, o, stats), runs = ctx.saved_tensors, ctx.runs
        k, v = runs.gather(k), runs.gather(v)
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        runs.execute(q=q, k=k, v=v, o=o, stats=stats, dO=grad.contiguous(), dq=dq, dk=dk, dv=dv)
        return dq, runs.sum_copies(dk), runs.sum_copies(dv), None


@triton.jit
def _sum_copies(
    grad: tl.tensor, total: tl.tensor, copies: tl.tensor, starts: tl.tensor, width: tl.constexpr,
    block: tl.constexpr,
) -> None:  # fmt: skip
    node, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    position, sums = tl.load(copies + 3 * node + 2), tl.zeros([block], tl.float32)
    for run in range(tl.load(copies + 3 * node), tl.load(copies + 3 * node + 1) + 1):
        sums += tl.load(grad + (tl.load(starts + run) + position) * width + at, at < width, 0.0)
    tl.store(total + node * width + at, sums, at < width)


def _rounded(size: int, least: int) -> int:
    return max(triton.next_power_of_2(int(size)), least)


@functools.cache
def _shared_handle() -> Any:
    import cudnn

    return cudnn.create_handle()


def _handle() -> Any:
    import cudnn

    cudnn.set_stream(_shared_handle(), torch.cuda.current_stream().cuda_stream)
    return _shared_handle()


@functools.cache
def _graph(
    heads: int, kv_heads: int, dim: int, runs: int, longest: int, tokens: int, backward: bool
) -> tuple[Any, dict[str, int]]:
    """cuDNN's plan, and the ids of its tensors."""
    import cudnn

    kinds = cudnn.data_type
    graph = cudnn.pygraph("tree", kinds.BFLOAT16, kinds.FLOAT, kinds.FLOAT, _handle())
    uids: dict[str, int] = {}

    def named(name: str, tensor: Any) -> Any:
        uids[name] = len(uids) + 1
        tensor.set_uid(uids[name])
        return tensor

    def column(name: str, length: int, kind: Any) -> Any:
        return named(name, graph.tensor(dim=[length, 1, 1, 1], stride=[1, 1, 1, 1], data_type=kind))

    widths = {
        "q": (heads, dim, kinds.BFLOAT16),
        "kv": (kv_heads, dim, kinds.BFLOAT16),
        "stats": (heads, 1, kinds.FLOAT),
    }
    offsets = {like: column(f"{like}_offsets", runs + 1, kinds.INT64) for like in widths}

    def ragged(name: str, like: str, output: Any = None) -> Any:
        count, size, kind = widths[like]
        shape, strides = [runs, count, longest, size], [longest * count * size, size, count * size, 1]
        if tensor := output:
            tensor.set_output(True).set_dim(shape).set_stride(strides).set_data_type(kind)
        else:
            tensor = graph.tensor(dim=shape, stride=strides, data_type=kind)
        tensor.set_ragged_offset(offsets[like])
        return named(name, tensor)

    given = {name: column(name, runs, kinds.INT32) for name in ("seq_len_q", "seq_len_kv")}
    given |= {"q": ragged("q", "q"), "k": ragged("k", "kv"), "v": ragged("v", "kv")}
    given |= {"attn_scale": dim**-0.5, "use_padding_mask": True}
    given |= {"diagonal_alignment": cudnn.diagonal_alignment.BOTTOM_RIGHT, "diagonal_band_right_bound": 0}
    if backward:
        given |= {"o": ragged("o", "q"), "dO": ragged("dO", "q"), "stats": ragged("stats", "stats")}
        outputs = graph.sdpa_backward(**given, max_total_seq_len_q=tokens, max_total_seq_len_kv=tokens)
        names = {"dq": "q", "dk": "kv", "dv": "kv"}
    else:
        outputs, names = graph.sdpa(**given, generate_stats=True), {"o": "q", "stats": "stats"}
    for (name, like), output in zip(names.items(), outputs, strict=True):
        ragged(name, like, output)
    graph.build([cudnn.heur_mode.A])
    return graph, uids
