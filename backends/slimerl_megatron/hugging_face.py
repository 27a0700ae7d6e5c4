"""Reads and writes Hugging Face checkpoints."""

import contextlib
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from slimerl.config.architecture import overlaid
from slimerl.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, SINGLE
from slimerl.plan.plan import TrainerSetup
from slimerl.system import export_folder
from slimerl.system.files import sync_files
from slimerl.types.errors import SlimerlError, UsageError
from slimerl.types.trainer import TensorInfo
from slimerl_megatron.lora import PREFIX
from slimerl_megatron.models import TEXT_ONLY
from slimerl_megatron.shards import EMBEDDING, Shard, TensorSlice
from slimerl_megatron.stored_tensors import StoredTensor, by_expert, open_tensors, with_outputs_first

HEAD = "lm_head.weight"
# PEFT knows a module by transformers' name for it, which for Gemma 3 and Nemotron-H is not the checkpoint's.
AS_MODULE = {"language_model.model.": "model.language_model.", "backbone.": "model."}
HUB_TOKENS = {"token", "use_auth_token"}  # some versions of transformers saved these arguments
# The names under which transformers saves some tensors, by their released names.
SAVED_AS = {"backbone.embeddings.weight": "backbone.embedding.weight"}
FILE_ELEMENTS = 1 << 29  # in one file of untrained tensors


@torch.no_grad()
def load(shards: list[Shard], folder: Path) -> None:
    """Fill this rank's shards, reading only their slices of the files."""
    with open_tensors(folder) as tensors:
        if shards and shards[0].model.transposed_experts:
            tensors = with_outputs_first(tensors, shards[0].model.hidden)
        tensors = dict(by_expert(tensors)) | tensors
        for shard in shards:
            is_tied_embedding = shard.model.tied and shard.weight.megatron == EMBEDDING
            tied_head = tensors.get(HEAD) if is_tied_embedding else None
            for piece in shard.hugging_face():
                _load_piece(piece, tensors, tied_head, folder)


def _load_piece(
    piece: TensorSlice, tensors: dict[str, StoredTensor], tied_head: StoredTensor | None, folder: Path
) -> None:
    """Fill one piece. A tied embedding may be stored as the head, or as both if the two are equal."""
    other_name = SAVED_AS.get(piece.name) or _text_name(piece.name)
    stored = tensors.get(piece.name) or tensors.get(other_name) or tied_head
    if stored is None:
        raise UsageError(f"{folder} has no tensor {piece.name}")
    if stored.shape != piece.shape:
        raise UsageError(f"{piece.name} in {folder} is {list(stored.shape)}; config.json says {piece.shape}")
    values = stored.read(piece.region)
    if tied_head and not torch.equal(tied_head.read(piece.region), values):
        raise UsageError(
            f"{folder} has a {HEAD} that differs from its embedding, though config.json ties the "
            "two; to train that head, set tie_word_embeddings to false"
        )
    piece.data.copy_(values.reshape(piece.data.shape))


@torch.no_grad()
def load_adapter(shards: list[Shard], folder: Path, group: dist.ProcessGroup) -> None:
    """Read an adapter that PEFT saved. A module that it did not adapt keeps its fresh adapter."""
    tensors = {_adapter_key(name): tensor for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items()}
    pieces = [piece for shard in shards for piece in shard.hugging_face()]
    by_rank: list[dict[str, tuple[int, ...]]] = [{}] * dist.get_world_size()
    dist.all_gather_object(by_rank, {_adapter_key(piece.name): piece.shape for piece in pieces}, group)
    shapes = {name: shape for rank_shapes in by_rank for name, shape in rank_shapes.items()}
    for name, tensor in tensors.items():
        if name not in shapes:
            raise UsageError(f"the adapter in {folder} has {name}, but no such module takes an adapter")
        if tensor.shape != shapes[name]:
            raise UsageError(f"{name} in {folder} is {list(tensor.shape)}; this model needs {shapes[name]}")
    for piece in pieces:
        name = _adapter_key(piece.name)
        if name in tensors:
            piece.data.copy_(tensors[name][piece.region].reshape(piece.data.shape))


def is_text_only(folder: Path) -> bool:
    """Tell whether the folder holds only the language part of a model with a vision tower."""
    config = folder / "config.json"
    return config.exists() and json.loads(config.read_bytes()).get("model_type") in TEXT_ONLY


def holds_any(shards: list[Shard], folder: Path) -> bool:
    """Tell whether the folder has a tensor of any of these shards."""
    with open_tensors(folder) as tensors:
        return any(piece.name in tensors for shard in shards for piece in shard.hugging_face())


def _text_name(name: str) -> str:
    """Return a tensor's name as it is in a model that was loaded without its vision tower."""
    return name.replace("model.language_model.", "model.", 1)


def _as_in_transformers(name: str) -> str:
    """Return a factor's name with its module named as in transformers."""
    for stored, module in AS_MODULE.items():
        name = name.replace(PREFIX + stored, PREFIX + module, 1)
    return name


def _adapter_key(name: str) -> str:
    """Return the one name that all spellings of a factor's name have."""
    return _text_name(_as_in_transformers(name))


def complete(
    written: dict[Path, list[TensorInfo]],
    adapter: dict[str, Tensor],
    setup: TrainerSetup,
    staging: Path,
    export: Path,
) -> None:
    """Make a whole model in `staging`, from the files of trained tensors that are `written` so far.

    This adds the checkpoint's tensors that are not trained, the settings, the tokenizer and any adapter.
    """
    written = dict(written)
    trained = {name for tensors in written.values() for name, *_ in tensors}
    with _untrained(setup, trained) as untrained:
        for number, stored in enumerate(untrained):
            tensors = on_the_host(_read_whole(stored, getattr(torch, setup.plan.dtype)))
            path = staging / f".untrained-{number}"
            write_tensors(tensors, path, export)
            written[path] = [
                (name, x.shape, str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()
            ]
    _name_files(written, staging)
    _copy_settings(setup, staging)
    if setup.chat_template:  # transformers prefers this file to tokenizer_config.json
        (staging / "chat_template.jinja").write_text(setup.chat_template, "utf-8")
    if adapter:
        write_adapter(adapter, setup, staging / export_folder.ADAPTER, export)
    sync_files(staging.rglob("*"))


def _read_whole(tensors: dict[str, StoredTensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Read the tensors as they are stored, except that quantised tensors are converted to `dtype`."""
    return {
        name: stored.whole().to(dtype) if stored.quantised else stored.whole()
        for name, stored in tensors.items()
    }


def _name_files(written: dict[Path, list[TensorInfo]], staging: Path) -> None:
    """Give the files of tensors the names that transformers looks for, and an index if there are several."""
    count = len(written)
    weight_map = {}
    total_size = 0
    for number, (path, tensors) in enumerate(written.items(), start=1):
        file = SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
        path.rename(staging / file)  # by name, since a listing may not show another node's file yet
        for name, shape, dtype in tensors:
            weight_map[name] = file
            total_size += math.prod(shape) * getattr(torch, dtype).itemsize
    if count > 1:
        _write_json(staging / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def write_adapter(tensors: dict[str, Tensor], setup: TrainerSetup, folder: Path, export: Path) -> None:
    """Write PEFT's files. Modules are named in full, or PEFT would also adapt routed experts."""
    assert setup.plan.trainer and setup.plan.trainer.lora
    folder.mkdir(exist_ok=True)
    tensors = {_as_in_transformers(name): tensor for name, tensor in tensors.items()}
    if setup.base and is_text_only(setup.base):
        tensors = {_text_name(name): tensor for name, tensor in tensors.items()}
    write_tensors(on_the_host(tensors), folder / ADAPTER_WEIGHTS, export)
    modules = sorted({name.removeprefix(PREFIX).partition(".lora_")[0] for name in tensors})
    base = setup.config.model.ref_load or setup.config.model.hf_checkpoint
    if setup.base and Path(base).expanduser().is_dir():
        base = str(setup.base)  # and not a link, which may move
    settings = setup.plan.trainer.lora.peft_config(modules) | {"base_model_name_or_path": base}
    _write_json(folder / ADAPTER_CONFIG, settings)


def on_the_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy each tensor into host memory of its own, as safetensors wants them."""
    return {
        name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()
    }


def write_tensors(tensors: dict[str, Tensor], path: Path, export: Path) -> None:
    """Write one file through to the disk. An error names the folder `export`, which the user knows."""
    try:
        path.touch()
        usual_mode = path.stat().st_mode
        save_file(tensors, path, {"format": "pt"})
        if path.stat().st_mode != usual_mode:  # safetensors makes a file that only its owner can read
            path.chmod(usual_mode)
    except (SafetensorError, OSError) as error:
        raise SlimerlError(f"cannot write {export}: {error}") from None
    sync_files([path])


@contextlib.contextmanager
def _untrained(setup: TrainerSetup, trained: set[str]) -> Iterator[list[dict[str, StoredTensor]]]:
    """Open the tensors that an export copies, grouped into files.

    Each part, such as a vision tower, comes from the model that the run began with, or else from
    --hf-checkpoint. The latter may hold no weights at all, if the run's weights came from --ref-load.
    """
    prefixes = setup.plan.model.untrained
    if setup.plan.trainer and setup.plan.trainer.mtp:  # the checkpoint may store its experts in another form
        assert setup.plan.model.mtp
        prefixes = tuple(prefix for prefix in prefixes if not setup.plan.model.mtp.prefix.startswith(prefix))
    if not prefixes:
        yield []
        return
    folders = [
        folder for folder in (setup.origin, setup.hf_folder) if folder and any(folder.glob("*.safetensors"))
    ]
    with contextlib.ExitStack() as stack:
        sources = [stack.enter_context(open_tensors(folder)) for folder in folders]
        files: dict[int, dict[str, StoredTensor]] = {}
        elements = 0
        for prefix in prefixes:
            for name, stored in _first_part(sources, prefix).items():
                if name not in trained:
                    files.setdefault(elements // FILE_ELEMENTS, {})[name] = stored
                    elements += math.prod(stored.shape)
        yield list(files.values())


def _first_part(sources: list[dict[str, StoredTensor]], prefix: str) -> dict[str, StoredTensor]:
    """Return the tensors under that prefix, from the first source that has any."""
    for tensors in sources:
        part = {name: stored for name, stored in tensors.items() if name.startswith(prefix)}
        if part:
            return part
    return {}


def _copy_settings(setup: TrainerSetup, folder: Path) -> None:
    """Copy config.json, the generation config and the tokenizer, changed to fit the exported weights."""
    source = setup.hf_folder
    dtype = setup.plan.dtype
    config = overlaid(json.loads((source / "config.json").read_bytes()), setup.plan.model.implied_fields)
    for part in (config, config.get("text_config", {})):
        part.pop("quantization_config", None)
        if part.pop("torch_dtype", None) or "dtype" in part:
            part["dtype"] = dtype
    if "auto_map" in config and _transformers_knows(config["model_type"]):
        del config["auto_map"]  # under trust_remote_code, loaders would look for code that is not copied
    _write_json(folder / "config.json", config | {"dtype": dtype})
    for name in (*export_folder.tokenizer_files(source), "generation_config.json"):
        if (source / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    for path in folder.glob("*_config.json"):
        settings = json.loads(path.read_bytes())
        if HUB_TOKENS & settings.keys():
            _write_json(path, settings)
    if setup.end_token is not None:
        _add_end_token(folder / "generation_config.json", setup.end_token, config)


def _transformers_knows(model_type: str) -> bool:
    from transformers import CONFIG_MAPPING  # slow to import

    return model_type in CONFIG_MAPPING


def _add_end_token(path: Path, end_token: int, config: dict[str, Any]) -> None:
    """Make generation stop at that token too."""
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    end_tokens = settings.get("eos_token_id", config.get("eos_token_id"))
    if end_tokens is None:
        end_tokens = []
    elif not isinstance(end_tokens, list):
        end_tokens = [end_tokens]
    if end_token not in end_tokens:
        _write_json(path, settings | {"eos_token_id": [end_token, *end_tokens]})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    """Write the values, without any Hub token among them."""
    public = {key: value for key, value in values.items() if key not in HUB_TOKENS}
    path.write_text(json.dumps(public, indent=2))
