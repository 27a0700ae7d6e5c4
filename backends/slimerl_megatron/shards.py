"""Locates each of this rank's parameters in the whole model, by the family's table of weights."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from slimerl.config.architecture import Architecture
from slimerl.types.trainer import MTP_KEYS
from slimerl_megatron.layers.adapter import Adapter
from slimerl_megatron.models import FAMILIES
from slimerl_megatron.models.family import Sharding, Weight
from slimerl_megatron.models.mtp_rows import mtp_rows

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
TOWER = "tower."
STORED_BUFFERS = ("router.expert_bias", "output_scale")  # weights that are never trained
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
    rank: int  # among the ranks that split the weight
    ranks: int
    copy: bool  # whether another TP or PP rank holds the original
    model: Architecture
    adapter: Adapter | None = None

    def hugging_face(self) -> Iterator[TensorSlice]:
        """Yield the shard's pieces in the tensors of a Hugging Face checkpoint."""
        if not self.weight.hugging_face:
            return
        pieces = []
        for name, part in zip(self.weight.hugging_face, self.parts(self.data), strict=True):
            rows = len(part) * part.shape[1] if self.weight.sharding is Sharding.QKV else len(part)
            pieces.append(self._piece(name.format(layer=self.layer, expert=self.expert), part, rows))
        for piece in _stacked(pieces):
            if piece.name:
                yield self._as_stored(piece)

    def merged(self) -> "Shard":
        """Return a copy in fp32 that includes the adapter."""
        assert self.adapter
        return replace(self, data=self.adapter.merged(self.data.float()))

    def megatron(self) -> Iterator[TensorSlice]:
        """Yield contiguous pieces in a Megatron checkpoint's tensor, without its layer and expert axes."""
        if self.data.ndim > 2:  # a convolution's weight
            return replace(self, data=self.data.flatten(1)).megatron()
        parts = self.parts(self.data) if self.weight.sharding is Sharding.ROWS else [self.data]
        return _stacked([self._piece(self.weight.megatron, part, len(part)) for part in parts])

    def parts(self, rows: Tensor) -> Sequence[Tensor]:
        """Split a tensor that has the parameter's rows into one view for each Hugging Face name."""
        model = self.model
        if self.weight.sharding is Sharding.QKV:
            if model.windowed and self.layer is not None:
                model = model.in_layer(model.layer_specs[self.layer])
            queries = model.heads // model.kv_heads * model.head_dim
            if model.output_gate:
                queries *= 2
            groups = rows.unflatten(0, (model.kv_heads // self.ranks, -1))
            sizes = [queries, model.head_dim, model.head_dim]
            return groups.split(sizes[: len(self.weight.hugging_face)], dim=1)
        if self.weight.sizes:
            return rows.split([size // self.ranks for size in self.weight.sizes(model)])
        return rows.chunk(len(self.weight.hugging_face))

    @property
    def of_mtp_layer(self) -> bool:
        return self.weight.megatron.startswith(MTP_KEYS)

    @property
    def has_own_tensors(self) -> bool:
        """Whether the shard has Hugging Face tensors to itself. An expert may be stacked with the others."""
        return self.expert is None or "{expert}" in self.weight.hugging_face[0]

    def _as_stored(self, piece: TensorSlice) -> TensorSlice:
        """Return the piece with the axes that its Hugging Face tensor has."""
        shape = piece.shape
        region = piece.region
        data = piece.data
        if self.weight.stored == "transposed":
            shape = shape[::-1]
            region = region[::-1]
            data = data.T
        elif self.weight.stored == "as a convolution":
            shape = (shape[0], 1, shape[1])
            region = (region[0], slice(0, 1), region[1])
        if self.expert is not None and not self.has_own_tensors:
            shape = (self.model.experts, *shape)
            region = (slice(self.expert, self.expert + 1), *region)
        return TensorSlice(piece.name, shape, region, data)

    def _piece(self, name: str, part: Tensor, rows: int) -> TensorSlice:
        """Place this rank's part in the tensor that all TP ranks' parts make up."""
        shape = [rows, *self.data.shape[1:]]
        region = [slice(0, size) for size in shape]
        if self.weight.sharding is not Sharding.WHOLE:
            axis = 1 if self.weight.sharding is Sharding.COLUMNS else 0
            region[axis] = slice(self.rank * shape[axis], (self.rank + 1) * shape[axis])
            shape[axis] *= self.ranks
        if self.weight.sharding is Sharding.VOCAB:  # the padding is left out
            shape[0] = self.model.vocab
            part = part[: shape[0] - region[0].start]
            region[0] = slice(region[0].start, region[0].start + len(part))
        return TensorSlice(name, tuple(shape), tuple(region), part)


def _stacked(pieces: list[TensorSlice]) -> Iterator[TensorSlice]:
    """Yield the pieces, with those of one name placed below each other in one tensor."""
    for name, group in itertools.groupby(pieces, lambda piece: piece.name):
        same_name = list(group)
        shape = (sum(piece.shape[0] for piece in same_name), *same_name[0].shape[1:])
        start = 0
        for piece in same_name:
            rows, *other_axes = piece.region
            region = (slice(start + rows.start, start + rows.stop), *other_axes)
            yield TensorSlice(name, shape, region, piece.data)
            start += piece.shape[0]


def shards(network: Any, model: Architecture) -> list[Shard]:
    """Return a shard for each of this rank's weights, and for each of its experts. Adapters have none."""
    table = {weight.megatron: weight for weight in (*FAMILIES[model.family].weights, VALUE_HEAD)}
    if model.mtp:
        table |= {row.megatron: row for row in mtp_rows(model.mtp, FAMILIES[model.family].weights)}
    tp_group = parallel_state.get_tensor_model_parallel_group()
    buffers = [(name, x) for name, x in network.named_buffers() if name.endswith(STORED_BUFFERS)]
    found: list[Shard] = []
    for name, parameter in (*network.named_parameters(), *buffers):
        if ".adapter." in name:
            continue
        owner, _, kind = name.rpartition(".")
        adapter = getattr(network.get_submodule(owner), "adapter", None) if kind == "weight" else None
        layer = None
        if match := re.match(r"decoder\.layers\.(\d+)\.(.*)", name):
            layer = network.decoder.layers[int(match[1])].layer_number - 1  # counted over all stages
            name = "decoder.layers.{layer}." + match[2]
        is_tied_head = name == OUTPUT and model.tied
        if name.startswith(TOWER):
            weight = Weight(name, Sharding.WHOLE, (name.replace(TOWER, "model.", 1),))
        else:
            weight = table[EMBEDDING if is_tied_head else name]
        shard = Shard(
            weight=weight,
            parameter=parameter,
            data=parameter.data,
            layer=layer,
            expert=None,
            rank=tp_group.rank(),
            ranks=tp_group.size(),
            copy=is_tied_head or (weight.sharding is Sharding.WHOLE and tp_group.rank() > 0),
            model=model,
            adapter=adapter,
        )
        if ".mlp.experts." in name:
            found += _by_expert(shard)
        elif model.keys_are_values and weight.sharding is Sharding.QKV:
            found.append(_without_values_if_full(shard))
        else:
            found.append(shard)
    return found


def as_exported(shards: list[Shard]) -> list[Shard]:
    """Return the shards under the rows by which an export stores them."""
    found = []
    for shard in shards:
        rows = {weight.megatron: weight for weight in FAMILIES[shard.model.family].exported}
        found.append(replace(shard, weight=rows.get(shard.weight.megatron, shard.weight)))
    return found


def _without_values_if_full(qkv: Shard) -> Shard:
    """Leave the value projection out of a layer with no window, whose keys serve as its values."""
    assert qkv.layer is not None
    if qkv.model.layer_specs[qkv.layer].window:
        return qkv
    return replace(qkv, weight=replace(qkv.weight, hugging_face=qkv.weight.hugging_face[:2]))


def mtp_copies(shards: list[Shard], model: Architecture) -> list[Shard]:
    """Return the embedding and the head under the names by which the prediction layer stores them again."""
    assert model.mtp
    sources = {model.mtp.embedding_copy: EMBEDDING, model.mtp.head_copy: EMBEDDING if model.tied else OUTPUT}
    found = []
    for module, source in sources.items():
        name = f"{model.mtp.prefix}{module}.weight"
        for shard in shards:
            if module and shard.weight.megatron == source:
                found.append(replace(shard, weight=replace(shard.weight, hugging_face=(name,), unit=name)))
    return found


def _by_expert(stacked: Shard) -> Iterator[Shard]:
    """Yield a shard for each expert in a parameter that stacks all of this rank's experts."""
    group = parallel_state.get_expert_tensor_parallel_group()
    first = parallel_state.get_expert_model_parallel_rank() * len(stacked.data)
    for expert, data in enumerate(stacked.data, start=first):
        yield replace(stacked, data=data, expert=expert, rank=group.rank(), ranks=group.size(), copy=False)
