"""Opens the tensors of a Hugging Face folder under the names in our tables, each readable by region.

Quantised tensors read as the numbers that they stand for, and stacked experts also as one tensor each.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from slimerl.config.hub import INDEX, weight_files
from slimerl.types.errors import UsageError

type Region = tuple[slice, ...]

STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # MXFP4's eight magnitudes; a fourth bit is the sign
MX_BLOCK = 32
INT4_PER_WORD = 8
# These go with a quantised tensor. Symmetric INT4 may come with zero points, which are then all zero.
COMPANIONS = ("_scale_inv", "_scales", ".weight_scale", ".weight_shape", ".weight_zero_point")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, of which only the regions that are asked for are read."""

    shape: tuple[int, ...]
    read: Callable[[Region], Tensor]
    quantised: bool = False

    def whole(self) -> Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))


@contextlib.contextmanager
def open_tensors(folder: Path) -> Iterator[dict[str, StoredTensor]]:
    """Open the folder's safetensors files, and give their tensors by name."""
    with contextlib.ExitStack() as stack:
        found: dict[str, Any] = {}
        for path in weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                raise UsageError(f"cannot read {path}: {error}") from None
            names = file.keys()
            twice = found.keys() & names
            if twice and not (folder / INDEX).exists():
                raise UsageError(
                    f"{folder} has {min(twice)} in two files, and no {INDEX} to say which counts"
                )
            found |= {name: file.get_slice(name) for name in names}
        yield dict(_dequantised(found, folder))


def by_expert(tensors: dict[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Yield each projection of each expert under its own name, if the experts are stacked.

    A stacked tensor is [experts, outputs, inputs], with all gates above all ups.
    """
    for name, stored in tensors.items():
        match = STACKED.fullmatch(name)
        if not match:
            continue
        projections = match[2].split("_")
        rows = stored.shape[1] // len(projections)
        for expert in range(stored.shape[0]):
            for i, projection in enumerate(projections):
                read = partial(_read_expert, stored, expert, i * rows)
                yield (
                    f"{match[1]}.{expert}.{projection}_proj.weight",
                    StoredTensor((rows, stored.shape[2]), read),
                )


def with_outputs_first(tensors: dict[str, StoredTensor], hidden: int) -> dict[str, StoredTensor]:
    """Transpose the stacked experts that are stored as [experts, inputs, outputs]. None may be square."""
    turned = {}
    for name, stored in tensors.items():
        match = STACKED.fullmatch(name)
        if match and stored.shape[1 if match[2] == "gate_up" else 2] == hidden:
            experts, inputs, outputs = stored.shape
            read = partial(_read_transposed, stored)
            turned[name] = StoredTensor((experts, outputs, inputs), read, stored.quantised)
    return tensors | turned


def _read_transposed(stored: StoredTensor, region: Region) -> Tensor:
    experts, outputs, inputs = region
    return stored.read((experts, inputs, outputs)).mT


def _read_expert(stored: StoredTensor, expert: int, start: int, region: Region) -> Tensor:
    rows = slice(start + region[0].start, start + region[0].stop)
    return stored.read((slice(expert, expert + 1), rows, region[1]))[0]


def _dequantised(found: dict[str, Any], folder: Path) -> Iterator[tuple[str, StoredTensor]]:
    """Yield each tensor by name. A quantised one is joined with its scales, which are not yielded."""
    settings = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    for name, values in found.items():
        shape = tuple(values.get_shape())
        if name.endswith(COMPANIONS):
            continue
        if values.get_dtype().startswith("F8"):
            block = settings.get("weight_block_size")
            scales = found.get(f"{name}_scale_inv")
            if not (block and scales):
                raise UsageError(f"{name} in {folder} is in FP8, but lacks its scales or weight_block_size")
            yield name, StoredTensor(shape, partial(_read_fp8, values, scales, block), quantised=True)
        elif name.endswith("_blocks") and name.removesuffix("blocks") + "scales" in found:
            plain_name = name.removesuffix("_blocks")
            experts, outputs, blocks = shape[:3]
            read = partial(_read_mxfp4, values, found[f"{plain_name}_scales"])
            yield plain_name, StoredTensor((experts, blocks * MX_BLOCK, outputs), read, quantised=True)
        elif name.endswith(".weight_packed"):
            plain_name = name.removesuffix("_packed")
            stored = _int4(values, found.get(f"{plain_name}_scale"), settings)
            if stored is None:
                raise UsageError(f"{name} in {folder} lacks scales that fit it and the quantization_config")
            yield plain_name, stored
        else:
            yield name, StoredTensor(shape, values.__getitem__)


def _read_fp8(values: Any, scales: Any, block: list[int], region: Region) -> Tensor:
    """Read a region in fp32. It may start inside a block, and the last block may be partial."""
    *outer_axes, rows, columns = region
    block_height, block_width = block
    row_blocks = torch.arange(rows.start, rows.stop) // block_height
    column_blocks = torch.arange(columns.start, columns.stop) // block_width
    block_scales = scales[(*outer_axes, slice(None))].float()
    return values[region].float() * block_scales[..., row_blocks[:, None], column_blocks]


def _int4(words: Any, scales: Any, settings: dict[str, Any]) -> StoredTensor | None:
    """Return a matrix that compressed-tensors packed, or None if its parts do not fit each other."""
    if scales is None or words.get_dtype() != "I32" or len(words.get_shape()) != 2:
        return None
    rows, width = words.get_shape()
    columns = width * INT4_PER_WORD
    for group in settings.get("config_groups", {}).values():
        size = group["weights"].get("group_size")
        if size in (None, -1):  # one scale for each row
            size = columns
        if scales.get_shape() == [rows, math.ceil(columns / size)]:
            return StoredTensor((rows, columns), partial(_read_int4, words, scales, size), quantised=True)
    return None


def _read_int4(words: Any, scales: Any, group_size: int, region: Region) -> Tensor:
    """Read a region in fp32. It may start inside a word, whose lowest four bits hold its first value."""
    rows, columns = region
    first_word, skipped = divmod(columns.start, INT4_PER_WORD)
    packed = words[rows, first_word : math.ceil(columns.stop / INT4_PER_WORD)]
    shifts = 4 * torch.arange(INT4_PER_WORD, dtype=torch.int32)
    codes = ((packed[..., None] >> shifts) & 15).flatten(1)
    numbers = codes[:, skipped : skipped + columns.stop - columns.start] - 8
    groups = torch.arange(columns.start, columns.stop) // group_size
    return numbers * scales[rows].float()[:, groups]


def _read_mxfp4(blocks: Any, scales: Any, region: Region) -> Tensor:
    """Read a region of [experts, inputs, outputs]. The file has the outputs first, and two inputs a byte."""
    experts, inputs, outputs = region
    pairs = blocks[experts, outputs].long()
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    numbers = torch.tensor([*E2M1, *(-x for x in E2M1)])[codes]
    exponents = scales[experts, outputs].int()[..., None] - 127
    return torch.ldexp(numbers, exponents).flatten(-2)[..., inputs].mT
