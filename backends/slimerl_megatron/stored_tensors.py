"""The tensors of a Hugging Face folder under the names of our tables, each readable by region.

FP8 and MXFP4 tensors read as the numbers that they stand for, and stacked experts also as one tensor each.
"""

import contextlib
import json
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

STACKED = re.compile(r"(.*\.mlp\.experts)\.(gate_up|down)_proj")
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # and the same below zero
MX_BLOCK = 32


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[Region], Tensor]
    quantised: bool = False

    def whole(self) -> Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))


@contextlib.contextmanager
def open_tensors(folder: Path) -> Iterator[dict[str, StoredTensor]]:
    with contextlib.ExitStack() as stack:
        found: dict[str, Any] = {}
        for path in weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                raise UsageError(f"cannot read {path}: {error}") from None
            names = file.keys()
            if (twice := found.keys() & names) and not (folder / INDEX).exists():
                raise UsageError(
                    f"{folder} has {min(twice)} in two files, and no {INDEX} to say which counts"
                )
            found |= {name: file.get_slice(name) for name in names}
        yield dict(_dequantised(found, folder))


def by_expert(tensors: dict[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Of experts that are stacked as [experts, outputs, inputs], with all gates above all ups."""
    for name, stored in tensors.items():
        if match := STACKED.fullmatch(name):
            parts = match[2].split("_")
            rows = stored.shape[1] // len(parts)
            for expert in range(stored.shape[0]):
                for i, part in enumerate(parts):
                    read = partial(_of_expert, stored, expert, i * rows)
                    yield (
                        f"{match[1]}.{expert}.{part}_proj.weight",
                        StoredTensor((rows, stored.shape[2]), read),
                    )


def _of_expert(stored: StoredTensor, expert: int, start: int, region: Region) -> Tensor:
    rows = slice(start + region[0].start, start + region[0].stop)
    return stored.read((slice(expert, expert + 1), rows, region[1]))[0]


def _dequantised(found: dict[str, Any], folder: Path) -> Iterator[tuple[str, StoredTensor]]:
    settings = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    for name, values in found.items():
        shape = tuple(values.get_shape())
        if name.endswith(("_scale_inv", "_scales")):
            continue
        if values.get_dtype().startswith("F8"):
            block, scales = settings.get("weight_block_size"), found.get(f"{name}_scale_inv")
            if not (block and scales):
                raise UsageError(f"{name} in {folder} is in FP8, but lacks its scales or weight_block_size")
            yield name, StoredTensor(shape, partial(_read_fp8, values, scales, block), True)
        elif name.endswith("_blocks") and (scales := found.get(name.removesuffix("blocks") + "scales")):
            read = partial(_read_mxfp4, values, scales)
            yield (
                name.removesuffix("_blocks"),
                StoredTensor((shape[0], shape[2] * MX_BLOCK, shape[1]), read, True),
            )
        else:
            yield name, StoredTensor(shape, values.__getitem__)


def _read_fp8(values: Any, scales: Any, block: list[int], region: Region) -> Tensor:
    """A region may start inside a block, and the last block may be partial."""
    rows, columns = (
        torch.arange(x.start, x.stop) // size for x, size in zip(region[-2:], block, strict=True)
    )
    return values[region].float() * scales[(*region[:-2], slice(None))].float()[..., rows[:, None], columns]


def _read_mxfp4(blocks: Any, scales: Any, region: Region) -> Tensor:
    """`region` is of [experts, inputs, outputs]. The file has the outputs first, and two inputs a byte."""
    experts, inputs, outputs = region
    pairs = blocks[experts, outputs].long()
    numbers = torch.tensor([*E2M1, *(-x for x in E2M1)])[
        torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    ]
    return torch.ldexp(numbers, scales[experts, outputs].int()[..., None] - 127).flatten(-2)[..., inputs].mT
