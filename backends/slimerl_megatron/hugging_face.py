"""Reads and writes Hugging Face checkpoints."""

import contextlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from slimerl.data.checkpoints import sync_files
from slimerl.errors import UsageError
from slimerl_megatron.shards import Shard

INDEX = "model.safetensors.index.json"
COMPANIONS = ("*token*", "*.jinja", "chat_template*", "generation_config.json", "vocab.*", "merges.txt")


@torch.no_grad()
def load(shards: list[Shard], folder: Path) -> None:
    """Reads only this rank's slices."""
    with contextlib.ExitStack() as stack:
        files: dict[str, Any] = {}
        for path in _weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except (OSError, SafetensorError) as error:
                raise UsageError(f"cannot read {path}: {error}") from None
            files |= dict.fromkeys(file.keys(), file)
        for shard in shards:
            for piece in shard.hugging_face():
                if piece.name not in files:
                    raise UsageError(f"{folder} has no tensor {piece.name}")
                stored = files[piece.name].get_slice(piece.name)
                if tuple(stored.get_shape()) != piece.shape:
                    raise UsageError(
                        f"{piece.name} in {folder} is {stored.get_shape()}; config.json says {piece.shape}"
                    )
                piece.data.copy_(stored[piece.box].reshape(piece.data.shape))


def export(buckets: Iterable[dict[str, Tensor]], count: int, source: Path, folder: Path) -> None:
    """One file for each bucket. An earlier export is replaced only once this one is whole."""
    staging = folder / ".incomplete"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    places: dict[str, str] = {}
    size, dtype = 0, ""
    for i, tensors in enumerate(buckets):
        name = "model.safetensors" if count == 1 else f"model-{i + 1:05}-of-{count:05}.safetensors"
        save_file(
            {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()},
            staging / name,
            {"format": "pt"},
        )
        sync_files([staging / name])
        places |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
        dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
    if count > 1:
        (staging / INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2)
        )
    config = json.loads((source / "config.json").read_bytes())
    config.pop("torch_dtype", None)
    (staging / "config.json").write_text(json.dumps(config | {"dtype": dtype}, indent=2))
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, staging / path.name)
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    for new in staging.iterdir():
        new.replace(folder / new.name)
    staging.rmdir()


def _weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        try:
            names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        except (ValueError, KeyError) as error:
            raise UsageError(f"cannot read {folder / INDEX}: {error!r}") from None
        return [folder / name for name in sorted(names)]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise UsageError(f"{folder} has no .safetensors file, and weights in other formats are not read")
