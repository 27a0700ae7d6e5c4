"""Reads and writes Megatron's distributed checkpoint (torch_dist).

Each rank writes the slices of the whole tensors that its optimizer owns, and reads the slices that it needs.
So nothing is gathered, and any layout reads what any other wrote.
"""

import contextlib
import errno
import functools
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from torch import Size, Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from slimerl.system.files import save_tensors, sync_files, writing
from slimerl.types.errors import DamagedCheckpoint, SlimerlError, UsageError
from slimerl.types.trainer import MTP_KEYS
from slimerl_megatron.optimizer import Learner
from slimerl_megatron.shards import EMBEDDING, OUTPUT, TOWER, VALUE_HEAD, Shard

COMMON = "common.pt"
STATE_KEYS = {"param": "param", "master_param": "param", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}


@dataclass(frozen=True)
class StoredSlice:
    """A block of one of the checkpoint's tensors, and the memory that it is written from or read into."""

    key: str
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]
    data: Tensor


@dataclass(frozen=True)
class _Location:
    """Where a checkpoint keeps a shard: under which key, and where on the axes of layers and of experts."""

    key: str
    outer_shape: tuple[int, ...]
    outer_offset: tuple[int, ...]


class Writer:
    """Saves one model, again and again."""

    def __init__(self, shards: list[Shard], learner: Learner | None, with_optimizer: bool) -> None:
        self.shards = [shard for shard in shards if not shard.copy]
        self.learner = learner
        self.with_optimizer = with_optimizer and learner is not None
        self._host: list[Tensor] = []

    def prepare(self, folder: Path, group: Any, snapshot: bool) -> Callable[[], None]:
        """Return the function that writes. After a snapshot, it may run while training goes on."""
        frozen = [shard for shard in self.shards if not (self.learner and shard.parameter.requires_grad)]
        slices = [part for shard in frozen for part in _all_slices(shard)]
        if self.learner:
            slices += _owned_slices(self.shards, self.learner, weights=True, state=self.with_optimizer)
        distinct = {(part.key, part.offset): part for part in slices}
        slices = list(distinct.values())
        if snapshot:
            slices = self._copy_to_host(slices)
        common = {"checkpoint_version": 3.0}
        if self.learner and self.with_optimizer:
            common["adam_steps"] = self.learner.steps_taken
            if self.learner.mtp_steps_taken is not None:
                common["mtp_adam_steps"] = self.learner.mtp_steps_taken
        return functools.partial(_write, slices, common, folder, group)

    def _copy_to_host(self, slices: list[StoredSlice]) -> list[StoredSlice]:
        """Return the slices in host buffers, which the next save uses again."""
        if not self._host:
            self._host = [torch.empty_like(part.data, device="cpu") for part in slices]
        return [
            replace(part, data=host.copy_(part.data)) for part, host in zip(slices, self._host, strict=True)
        ]


def _write(slices: list[StoredSlice], common: dict[str, Any], folder: Path, group: Any) -> None:
    try:
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(slices), process_group=group)
    except dcp.CheckpointException as error:  # a BaseException, which nothing above expects
        raise SlimerlError(f"cannot save {folder}: {_cause(error, folder)}") from None
    with writing(folder):
        sync_files(folder.glob(f"__{dist.get_rank()}_*.distcp"))
        if dist.get_rank() == 0:
            save_tensors(common, folder / COMMON)
            save_config(CheckpointingConfig("torch_dist"), folder)


def _cause(error: dcp.CheckpointException, folder: Path) -> str:
    """Return why a save failed. torch hides a full disk behind a failed check of its own."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(folder).free < 2**20:
            return os.strerror(errno.ENOSPC)
    return str(_first_failure(error))


def _first_failure(error: dcp.CheckpointException) -> BaseException:
    exception, _traceback = next(iter(error.failures.values()))
    return exception


def load_weights(shards: list[Shard], folder: Path) -> None:
    """Read this rank's shards from a checkpoint of any layout."""
    if not shards:  # a stage may have no adapter
        return
    stored = _read_metadata(folder)
    model = shards[0].model
    # No rank reads an extra layer or a tied model's output layer, so only this check would notice them.
    surplus = [f"decoder.layers.{model.layers}."]
    if model.tied:
        surplus.append(OUTPUT)
    for key in stored:
        if key.startswith(tuple(surplus)) and "_extra_state" not in key:
            raise UsageError(f"the checkpoint {folder} has {key}, which by config.json the model lacks")
    # A critic may start from a policy, and a run with images may start from a text-only checkpoint.
    optional = (VALUE_HEAD.megatron, TOWER)
    slices: list[StoredSlice] = []
    for shard in shards:
        name = shard.weight.megatron
        if name in stored or not name.startswith(optional):
            slices += _all_slices(shard, stored)
    _read(slices, folder, stored)


def has_trained_tower(folder: Path) -> bool:
    """Tell whether the vision tower has optimizer state. A frozen tower is stored too, but without any."""
    return any(key.startswith(f"optimizer.state.exp_avg.{TOWER}") for key in _read_metadata(folder))


def has_mtp_layer(folder: Path) -> bool:
    """Tell whether the checkpoint holds a trained multi-token prediction layer."""
    return any(key.startswith(MTP_KEYS) for key in _read_metadata(folder))


def load_optimizer(shards: list[Shard], learner: Learner, folder: Path) -> None:
    """Read Adam's state, unless the checkpoint was saved without it. A new prediction layer has none."""
    common = torch.load(folder / COMMON, weights_only=True)
    if "adam_steps" in common:
        slices = list(_owned_slices(shards, learner, weights=False, state=True))
        if "mtp_adam_steps" not in common:
            slices = [part for part in slices if MTP_KEYS not in part.key]
        _read(slices, folder, _read_metadata(folder))
        learner.set_steps_taken(common["adam_steps"], mtp_steps=common.get("mtp_adam_steps", 0))


def _owned_slices(shards: list[Shard], learner: Learner, weights: bool, state: bool) -> Iterator[StoredSlice]:
    """Yield the weights, the optimizer's state, or both, of the ranges that this rank optimises."""
    by_parameter = defaultdict(list)
    for shard in shards:
        by_parameter[shard.parameter].append(shard)
    for owned in learner.owned():
        by_prefix = {}
        if state:
            for name, tensor in owned.state.items():
                by_prefix[f"optimizer.state.{STATE_KEYS[name]}."] = tensor.data
        if weights:
            stop = owned.start + len(owned.state["param"])
            by_prefix[""] = owned.parameter.data.view(-1)[owned.start : stop]
        for shard in by_parameter[owned.parameter]:
            for prefix, flat in by_prefix.items():
                yield from _slices(shard, flat, start=owned.start, prefix=prefix)


def _all_slices(shard: Shard, stored: Container[str] = ()) -> Iterator[StoredSlice]:
    return _slices(shard, shard.parameter.data.view(-1), stored=stored)


def _slices(
    shard: Shard, flat: Tensor, start: int = 0, prefix: str = "", stored: Container[str] = ()
) -> Iterator[StoredSlice]:
    """Yield the blocks of the checkpoint that `flat` fills.

    `flat` stands for the parameter's elements from `start` on. It may begin and end inside a row, so each
    piece gives up to three blocks: the rest of a row, whole rows, and the start of a row.
    """
    location = _locate(shard, stored)
    outer_sizes = (1,) * len(location.outer_shape)
    for piece in shard.megatron():
        # These three count elements from the start of `flat`.
        origin = int(piece.data.storage_offset()) - int(shard.parameter.storage_offset()) - start
        at = max(origin, 0)
        stop = min(origin + piece.data.numel(), len(flat))
        width = piece.data.shape[1] if piece.data.ndim == 2 else 1
        while at < stop:
            row, column = divmod(at - origin, width)
            whole_rows = (stop - at) // width if column == 0 else 0
            size = (whole_rows, width) if whole_rows else (1, min(width - column, stop - at))
            offset = tuple(side.start + i for side, i in zip(piece.region, (row, column), strict=False))
            data = flat[at : at + size[0] * size[1]].view(outer_sizes + size[: piece.data.ndim])
            yield StoredSlice(
                key=prefix + location.key,
                shape=location.outer_shape + piece.shape,
                offset=location.outer_offset + offset,
                data=data,
            )
            at += data.numel()


def _locate(shard: Shard, stored: Container[str]) -> _Location:
    """Return the shard's location among the stored keys, or else the location that we write it to."""
    name = shard.weight.megatron.replace("mlp.experts.", "mlp.experts.experts.")
    shape = () if shard.expert is None else (shard.model.experts,)
    offset = () if shard.expert is None else (shard.expert,)
    if shard.layer is None:
        return _Location(name, shape, offset)
    # Megatron's keys depend on its layer spec. Layers are stacked along an axis only if they are all alike.
    names = (name, name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"))
    candidates = []
    if len({(spec.mixer, spec.mlp) for spec in shard.model.layer_specs}) == 1 and not shard.model.windowed:
        for spelling in names:
            key = spelling.replace("{layer}.", "")
            candidates.append(_Location(key, (shard.model.layers, *shape), (shard.layer, *offset)))
    for spelling in names:
        candidates.append(_Location(spelling.format(layer=shard.layer), shape, offset))
    return next((location for location in candidates if location.key in stored), candidates[0])


def _read_metadata(folder: Path) -> dict[str, Any]:
    try:
        return dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    except Exception as error:
        raise DamagedCheckpoint(folder, f"its .metadata cannot be read: {error!r}") from None


def _read(slices: list[StoredSlice], folder: Path, stored: dict[str, Any]) -> None:
    """Check that each slice's tensor is stored in the right shape, and then fill the slices."""
    for part in slices:
        if part.key not in stored:
            raise UsageError(f"the checkpoint {folder} has no tensor {part.key}")
        size = tuple(stored[part.key].size)
        has_padding = part.key.endswith((EMBEDDING, OUTPUT)) and size[0] > part.shape[0]
        first_axis = 1 if has_padding else 0
        if size[first_axis:] != part.shape[first_axis:]:
            raise UsageError(f"{part.key} in {folder} is {size}; config.json says {part.shape}")
    try:
        reader = dcp.FileSystemReader(folder)
        dcp.load({}, storage_reader=reader, planner=_LoadPlanner(slices, stored), no_dist=True)
    except dcp.CheckpointException as error:
        raise DamagedCheckpoint(folder, _first_failure(error)) from None


def _chunk(part: StoredSlice) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(Size(part.offset), part.data.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, slices: list[StoredSlice]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.slices = {(part.key, part.offset): part for part in slices}

    def create_local_plan(self) -> SavePlan:
        items = []
        for part in self.slices.values():
            data = TensorWriteData(_chunk(part), TensorProperties(part.data.dtype), Size(part.shape))
            index = MetadataIndex(part.key, Size(part.offset))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def create_global_plan(self, plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Join the ranks' plans, and check by their sizes that no slice is missing or written twice.

        torch's own check compares every pair of a tensor's slices, which takes minutes with many experts.
        """
        self.global_plan, self.metadata = create_default_global_save_plan(self._dedup_save_plans(plans))
        for key, stored in self.metadata.state_dict_metadata.items():
            assert isinstance(stored, TensorStorageMetadata)
            count = sum(chunk.sizes.numel() for chunk in stored.chunks)
            if count != stored.size.numel():
                raise ValueError(f"the ranks hold {count} elements of {key}, which is {tuple(stored.size)}")
        return self.global_plan, self.metadata

    def resolve_data(self, item: WriteItem) -> Tensor:
        part = self.slices[item.index.fqn, tuple(item.index.offset or ())]
        # A view would drag its whole storage into the file.
        return part.data.to("cpu", copy=True)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, slices: list[StoredSlice], stored: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.stored = stored
        self.by_key: dict[str, list[StoredSlice]] = defaultdict(list)
        for part in slices:
            self.by_key[part.key].append(part)

    def create_local_plan(self) -> LoadPlan:
        items = []
        for key, slices in self.by_key.items():
            items += create_read_items_for_chunk_list(key, self.stored[key], list(map(_chunk, slices)))
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self.by_key[index.fqn][index.index].data
