"""Gathers the policy, or its adapter, into flat buckets of whole Hugging Face tensors, on every rank."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slimerl.types.trainer import TensorInfo
from slimerl_megatron.device import synchronize
from slimerl_megatron.shards import Shard
from slimerl_megatron.update_weight.ipc import Shareable


class _Kind(NamedTuple):
    """What all tensors of a bucket have in common."""

    of_experts: bool
    dtype: torch.dtype


class FlatBuckets(ABC):
    """Each bucket's tensors lie end to end in one of two buffers: one is sent while the other fills."""

    def __init__(self, contents: list[list[TensorInfo]], device: torch.device) -> None:
        self.contents, self.device = contents, device
        self.sizes = [sum(map(_bytes, bucket)) for bucket in contents]
        self.buffers: dict[int, Shareable] = {}

    @abstractmethod
    def gather(self, bucket: int) -> None:
        """Fills its buffer."""

    def buffer(self, bucket: int) -> Shareable:
        slot = bucket % 2
        if slot not in self.buffers:
            self.buffers[slot] = Shareable(max(self.sizes[slot::2]), self.device)
        return self.buffers[slot]

    def flat(self, bucket: int) -> Tensor:
        return self.buffer(bucket).bytes[: self.sizes[bucket]]

    def tensors(self, bucket: int) -> dict[str, Tensor]:
        parts = zip(
            self.contents[bucket],
            self.flat(bucket).split(list(map(_bytes, self.contents[bucket]))),
            strict=True,
        )
        return {name: part.view(getattr(torch, dtype)).view(shape) for (name, shape, dtype), part in parts}

    def release(self, reusable: bool = True) -> None:
        """GPU memory goes back. On a CPU, the buffers are kept unless a reader may still hold them."""
        if self.device.type == "cuda" or not reusable:
            self.buffers.clear()
        if self.device.type == "cuda":
            torch.cuda.ipc_collect()


def _bytes(tensor: TensorInfo) -> int:
    _, shape, dtype = tensor
    return math.prod(shape) * getattr(torch, dtype).itemsize


class Buckets(FlatBuckets):
    def __init__(
        self, shards: list[Shard], size: float, host_group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self.adapted: dict[str, Shard] = {}  # by the first of its names
        self.pieces, mine = defaultdict(list), set()
        for shard in shards:
            kind = _Kind(shard.expert is not None, shard.data.dtype)
            expert = shard.expert if shard.has_own_tensors else None
            unit = (shard.weight.unit or shard.weight.megatron, shard.layer, expert)
            for piece in () if shard.copy else shard.hugging_face():
                if not shard.adapter:
                    self.pieces[piece.name].append(piece)
                mine.add((kind, piece.name, piece.shape, unit))
            if shard.adapter and not shard.copy:
                self.adapted[next(shard.hugging_face()).name] = shard
        everyone: list[set[Any]] = [set()] * dist.get_world_size()
        dist.all_gather_object(everyone, mine, host_group)
        units = defaultdict(list)
        for kind, name, shape, unit in sorted(set().union(*everyone), key=lambda x: (str(x[0]), x[1])):
            units[kind, unit].append((name, shape, str(kind.dtype).removeprefix("torch.")))

        contents, self.kinds, filled = list[list[TensorInfo]](), list[_Kind](), 0
        for (kind, _), tensors in units.items():  # a unit is never divided
            needed = sum(map(_bytes, tensors))
            if not contents or kind != self.kinds[-1] or filled + needed > size:
                contents.append([])
                self.kinds.append(kind)
                filled = 0
            contents[-1] += tensors
            filled += needed
        super().__init__(contents, device)

    @torch.no_grad()
    def gather(self, bucket: int) -> None:
        """Each byte has one owner in a copy of the model, so one integer sum serves every layout, exactly."""
        group = parallel_state.get_model_parallel_group()
        if self.kinds[bucket].of_experts:
            group = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
        if group.size() > 1:
            self.flat(bucket).zero_()
        for name in (tensors := self.tensors(bucket)):
            merged = self.adapted[name].merged().hugging_face() if name in self.adapted else ()
            for piece in (*self.pieces.get(name, ()), *merged):
                tensors[piece.name][piece.region].view(piece.data.shape).copy_(piece.data)
        if group.size() > 1:
            dist.all_reduce(self.flat(bucket), group=group)
        synchronize(self.device)

    def stream(self) -> Iterator[dict[str, Tensor]]:
        for bucket in range(len(self.contents)):
            self.gather(bucket)
            yield self.tensors(bucket)
