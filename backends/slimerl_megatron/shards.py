"""Locates each of this rank's parameters in the whole model, by the family's table of weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from slimerl.config.architecture import Architecture
from slimerl_megatron.models import FAMILIES
from slimerl_megatron.models.family import Sharding, Weight

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
VALUE_HEAD = Weight("output_layer.value_weight", Sharding.WHOLE, ())


@dataclass(frozen=True)
class TensorSlice:
    """A part of a parameter, and the region that it fills in a whole tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    region: tuple[slice, ...]
    data: Tensor  # a view, with as many elements as the region


@dataclass(frozen=True)
class Shard:
    """What this rank holds of one weight of one layer, or of one expert."""

    weight: Weight
    parameter: Tensor
    data: Tensor  # the parameter, or one expert of it
    layer: int | None
    expert: int | None
    rank: int  # among those that split it
    ranks: int
    copy: bool  # of what another TP or PP rank holds
    model: Architecture

    def hugging_face(self) -> Iterator[TensorSlice]:
        names = [name.format(layer=self.layer, expert=self.expert) for name in self.weight.hugging_face]
        parts = list(self.data.chunk(len(names))) if names else []
        if self.weight.sharding is Sharding.QKV:
            model, size = self.model, self.model.head_dim
            groups = self.data.unflatten(0, (model.kv_heads // self.ranks, -1))
            parts = list(groups.split([model.heads // model.kv_heads * size, size, size], dim=1))
        for name, part in zip(names, parts, strict=True):
            rows = len(part) * part.shape[1] if self.weight.sharding is Sharding.QKV else len(part)
            yield self._piece(name, part, rows)

    def megatron(self) -> Iterator[TensorSlice]:
        """Contiguous pieces, in the tensors of a Megatron checkpoint before its layer and expert axes."""
        stacked = len(self.weight.hugging_face) if self.weight.sharding is Sharding.ROWS else 1
        for i, part in enumerate(self.data.chunk(stacked)):
            piece = self._piece(self.weight.megatron, part, len(part))
            rows, (whole, *rest) = piece.region[0], piece.shape
            region = (slice(rows.start + i * whole, rows.stop + i * whole), *piece.region[1:])
            yield TensorSlice(piece.name, (whole * stacked, *rest), region, piece.data)

    def _piece(self, name: str, part: Tensor, rows: int) -> TensorSlice:
        shape = [rows, *self.data.shape[1:]]
        region = [slice(0, size) for size in shape]
        if self.weight.sharding is not Sharding.WHOLE:
            axis = int(self.weight.sharding is Sharding.COLUMNS)
            region[axis] = slice(self.rank * shape[axis], (self.rank + 1) * shape[axis])
            shape[axis] *= self.ranks
        if self.weight.sharding is Sharding.VOCAB:
            shape[0] = self.model.vocab
            part = part[: shape[0] - region[0].start]
            region[0] = slice(region[0].start, region[0].start + len(part))
        return TensorSlice(name, tuple(shape), tuple(region), part)


def shards(network: Any, model: Architecture) -> list[Shard]:
    table = {weight.megatron: weight for weight in (*FAMILIES[model.family].weights, VALUE_HEAD)}
    tensor = parallel_state.get_tensor_model_parallel_group()
    found = []
    for name, parameter in network.named_parameters():
        layer = None
        if match := re.match(r"decoder\.layers\.(\d+)\.(.*)", name):
            layer = network.decoder.layers[int(match[1])].layer_number - 1
            name = "decoder.layers.{layer}." + match[2]
        tied = name == OUTPUT and model.tied
        weight = table[EMBEDDING if tied else name]
        shard = partial(Shard, weight, parameter)
        if parameter.ndim == 3:
            group = parallel_state.get_expert_tensor_parallel_group()
            first = parallel_state.get_expert_model_parallel_rank() * len(parameter)
            for i, data in enumerate(parameter.data, first):
                found.append(shard(data, layer, i, group.rank(), group.size(), False, model))
        else:
            copy = tied or (weight.sharding is Sharding.WHOLE and tensor.rank() > 0)
            found.append(shard(parameter.data, layer, None, tensor.rank(), tensor.size(), copy, model))
    return found
