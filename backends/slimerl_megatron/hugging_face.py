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

from slimerl.config.hub import INDEX, SINGLE, weight_files
from slimerl.system import export_folder
from slimerl.system.files import sync_files
from slimerl.types.errors import SlimerlError, UsageError
from slimerl_megatron.shards import Shard

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
HUB_TOKENS = {"token", "use_auth_token"}  # some versions of transformers saved these arguments


@torch.no_grad()
def load(shards: list[Shard], folder: Path) -> None:
    """Reads only this rank's slices."""
    with contextlib.ExitStack() as stack:
        tensors = _open_tensors(folder, stack)
        tied_head = tensors.get(HEAD) if shards[0].model.tied else None
        if tied_head is not None:
            tensors.setdefault(EMBEDDING, tied_head)
        for shard in shards:
            for piece in shard.hugging_face():
                if (stored := tensors.get(piece.name)) is None:
                    raise UsageError(f"{folder} has no tensor {piece.name}")
                if tuple(shape := stored.get_shape()) != piece.shape:
                    raise UsageError(f"{piece.name} in {folder} is {shape}; config.json says {piece.shape}")
                values = stored[piece.region]
                if piece.name == EMBEDDING and tied_head and not torch.equal(tied_head[piece.region], values):
                    raise UsageError(
                        f"{folder} has a {HEAD} that differs from its embedding, though config.json ties the "
                        "two; to train that head, set tie_word_embeddings to false"
                    )
                piece.data.copy_(values.reshape(piece.data.shape))


def export(
    buckets: Iterable[dict[str, Tensor]],
    count: int,
    source: Path,
    folder: Path,
    end_token: int | None,
    chat_template: str | None = None,
) -> None:
    """One file for each bucket. `end_token` is one that the model was trained to end its turns with."""
    with export_folder.replacing(folder) as staging:
        places: dict[str, str] = {}
        size, dtype = 0, ""
        for i, tensors in enumerate(buckets):
            name = SINGLE if count == 1 else f"model-{i + 1:05}-of-{count:05}.safetensors"
            copies = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
            try:
                save_file(copies, staging / name, {"format": "pt"})
            except SafetensorError as error:
                raise SlimerlError(f"cannot write {folder}: {error}") from None
            sync_files([staging / name])
            places |= dict.fromkeys(tensors, name)
            size += sum(tensor.nbytes for tensor in tensors.values())
            dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
        if count > 1:
            _write_json(staging / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
        _copy_settings(source, staging, dtype, end_token)
        if chat_template:  # transformers prefers this file to tokenizer_config.json
            (staging / "chat_template.jinja").write_text(chat_template, "utf-8")
        sync_files(staging.rglob("*"))


def _copy_settings(source: Path, folder: Path, dtype: str, end_token: int | None) -> None:
    config = json.loads((source / "config.json").read_bytes())
    config.pop("torch_dtype", None)
    _write_json(folder / "config.json", config | {"dtype": dtype})
    for name in (*export_folder.tokenizer_files(source), "generation_config.json"):
        if (source / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    for path in folder.glob("*_config.json"):
        if HUB_TOKENS & (settings := json.loads(path.read_bytes())).keys():
            _write_json(path, settings)
    if end_token is not None:
        path = folder / "generation_config.json"
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        known = settings.get("eos_token_id", config.get("eos_token_id"))
        known = known if isinstance(known, list) else [] if known is None else [known]
        if end_token not in known:
            _write_json(path, settings | {"eos_token_id": [end_token, *known]})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps({key: values[key] for key in values if key not in HUB_TOKENS}, indent=2))


def _open_tensors(folder: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            file = stack.enter_context(safe_open(path, "pt"))
        except (OSError, SafetensorError) as error:
            raise UsageError(f"cannot read {path}: {error}") from None
        names = file.keys()
        if (twice := tensors.keys() & names) and not (folder / INDEX).exists():
            raise UsageError(f"{folder} has {min(twice)} in two files, and no {INDEX} to say which counts")
        tensors |= {name: file.get_slice(name) for name in names}
    return tensors
