"""Gathers the policy into flat buckets of whole Hugging Face tensors, on every rank."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slimerl.types.trainer import TensorInfo
from slimerl_megatron.device import synchronize
from slimerl_megatron.shards import Shard
from slimerl_megatron.update_weight.ipc import Shareable


class Buckets:
    def __init__(self, shards: list[Shard], size: int, host_group: dist.ProcessGroup) -> None:
        self.dtype, self.device = shards[0].data.dtype, shards[0].data.device
        self.pieces, mine = defaultdict(list), set()
        for shard in shards:
            unit = (
                shard.expert is not None,
                shard.weight.unit or shard.weight.megatron,
                shard.layer,
                shard.expert,
            )
            for piece in () if shard.copy else shard.hugging_face():
                self.pieces[piece.name].append(piece)
                mine.add((piece.name, piece.shape, unit))
        everyone: list[set[Any]] = [set()] * dist.get_world_size()
        dist.all_gather_object(everyone, mine, host_group)
        units = defaultdict(list)
        for name, shape, unit in sorted(set().union(*everyone), key=lambda each: (each[2][0], each[0])):
            units[unit].append((name, shape))

        self.contents: list[list[TensorInfo]] = []
        self.of_experts: list[bool] = []
        self.sizes: list[int] = []  # in bytes
        for (expert, *_), tensors in units.items():  # a unit is never divided
            needed = sum(math.prod(shape) for _, shape in tensors) * self.dtype.itemsize
            if not self.contents or expert != self.of_experts[-1] or self.sizes[-1] + needed > size:
                self.contents.append([])
                self.of_experts.append(expert)
                self.sizes.append(0)
            self.contents[-1] += tensors
            self.sizes[-1] += needed
        self.buffers: dict[int, Shareable] = {}  # two: one is sent while the other fills

    def buffer(self, bucket: int) -> Shareable:
        slot = bucket % 2
        if slot not in self.buffers:
            self.buffers[slot] = Shareable(max(self.sizes[slot::2]), self.device)
        return self.buffers[slot]

    def flat(self, bucket: int) -> Tensor:
        return self.buffer(bucket).bytes[: self.sizes[bucket]]

    def tensors(self, bucket: int) -> dict[str, Tensor]:
        contents = self.contents[bucket]
        parts = self.flat(bucket).view(self.dtype).split([math.prod(shape) for _, shape in contents])
        return {name: part.view(shape) for (name, shape), part in zip(contents, parts, strict=True)}

    @torch.no_grad()
    def gather(self, bucket: int) -> None:
        """Each byte has one owner in a copy of the model, so one integer sum serves every layout, exactly."""
        group = parallel_state.get_model_parallel_group()
        if self.of_experts[bucket]:
            group = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
        if group.size() > 1:
            self.flat(bucket).zero_()
        for name, tensor in self.tensors(bucket).items():
            for piece in self.pieces.get(name, ()):
                tensor[piece.region].view(piece.data.shape).copy_(piece.data)
        if group.size() > 1:
            dist.all_reduce(self.flat(bucket), group=group)
        synchronize(self.device)

    def stream(self) -> Iterator[dict[str, Tensor]]:
        for bucket in range(len(self.contents)):
            self.gather(bucket)
            yield self.tensors(bucket)

    def release(self) -> None:
        """GPU memory goes back; on a CPU the buffers are reused."""
        if self.device.type == "cuda":
            self.buffers.clear()
            torch.cuda.ipc_collect()
