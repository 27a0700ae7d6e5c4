"""Reads from a checkpoint or an adapter which model it belongs to, and the options under which it loads."""

import json
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from slimerl.checkpoint.folders import latest_folder, read_checkpoint
from slimerl.checkpoint.peft import adapter_flags
from slimerl.checkpoint.source import ModelSource
from slimerl.config.hub import ADAPTER_CONFIG, is_adapter, local_folder
from slimerl.types.errors import DamagedCheckpoint, UsageError
from slimerl.types.trainer import MTP_KEYS

TOWER = "tower."  # how the keys of a vision tower begin in a checkpoint


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    """A Megatron checkpoint or a PEFT adapter, with all that it takes to load its weights."""

    folder: Path
    source: ModelSource
    lora_flags: list[str]  # empty unless the folder holds only an adapter
    dtype: str
    has_tower: bool = False
    has_mtp_layer: bool = False


def find_stored_model(
    path: Path, *, step: int | None = None, hf_checkpoint: str | None = None, ref_load: str | None = None
) -> StoredModel:
    """Describe an adapter, a checkpoint, or the latest of a folder's checkpoints, unless `step` names one.

    `hf_checkpoint` and `ref_load` replace the models that the folder names.
    """
    path = path.expanduser().absolute()
    if step is not None:
        path /= f"iter_{step:07}"
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    folder = latest_folder(path)
    if folder:
        return _of_a_checkpoint(folder, hf_checkpoint, ref_load)
    if is_adapter(path):
        return _of_an_adapter(path, hf_checkpoint, ref_load)
    if (path / "config.json").exists():
        raise UsageError(f"{path} is in Hugging Face format already")
    raise UsageError(f"{path} holds no checkpoint, Hugging Face model or PEFT adapter")


def _of_a_checkpoint(folder: Path, hf_checkpoint: str | None, ref_load: str | None) -> StoredModel:
    checkpoint = read_checkpoint(folder)
    source = _source(folder, checkpoint.source if checkpoint else None, hf_checkpoint, ref_load)
    dtypes = _dtypes_of_weights(folder)
    ((usual_dtype, _),) = Counter(dtypes.values()).most_common(1)
    return StoredModel(
        folder=folder,
        source=source,
        lora_flags=shlex.split(checkpoint.lora["flags"]) if checkpoint and checkpoint.lora else [],
        dtype=_exact_dtype(usual_dtype),
        has_tower=any(key.startswith(TOWER) for key in dtypes),
        has_mtp_layer=any(key.startswith(MTP_KEYS) for key in dtypes),
    )


def _of_an_adapter(folder: Path, hf_checkpoint: str | None, ref_load: str | None) -> StoredModel:
    flags = adapter_flags(folder)
    base = json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
    source = _source(folder, ModelSource(hf_checkpoint=base) if base else None, hf_checkpoint, ref_load)
    settings = local_folder(source.hf_checkpoint, weights=False) / "config.json"
    try:
        config = json.loads(settings.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {settings}: {error}") from None
    config = config.get("text_config", {}) | config
    dtype = config.get("dtype") or config.get("torch_dtype")
    return StoredModel(folder=folder, source=source, lora_flags=shlex.split(flags), dtype=_exact_dtype(dtype))


def _source(
    folder: Path, recorded: ModelSource | None, hf_checkpoint: str | None, ref_load: str | None
) -> ModelSource:
    """Return what the folder records, with the user's models in place of its own."""
    if hf_checkpoint:
        source = ModelSource(hf_checkpoint=hf_checkpoint)
        if recorded:
            source = replace(recorded, hf_checkpoint=hf_checkpoint)
    elif not recorded:
        raise UsageError(
            f"{folder} does not say which model it was trained from; give that as --hf-checkpoint"
        )
    elif _is_gone(recorded.hf_checkpoint):
        raise UsageError(
            f"{folder} began from {recorded.hf_checkpoint}, which is gone; give a copy as --hf-checkpoint"
        )
    else:
        source = recorded
    if ref_load:
        return replace(source, ref_load=ref_load)
    if source.ref_load and _is_gone(source.ref_load):
        raise UsageError(
            f"{folder} is an adapter of {source.ref_load}, which is gone; give a copy as --ref-load"
        )
    return source


def _is_gone(model: str) -> bool:
    return Path(model).is_absolute() and not Path(model).is_dir()


def _exact_dtype(stored: str | None) -> str:
    """Return the type, among the two that the trainer has, that holds values of the stored type exactly."""
    return "bfloat16" if stored == "bfloat16" else "float32"


def _dtypes_of_weights(folder: Path) -> dict[str, str]:
    """Return the type of each weight in a Megatron checkpoint, by its key."""
    from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata  # slow to import

    try:
        stored = FileSystemReader(folder).read_metadata().state_dict_metadata
    except Exception as error:  # unpickling may raise anything
        raise DamagedCheckpoint(folder, f"its .metadata cannot be read: {error!r}") from None
    dtypes = {
        key: str(entry.properties.dtype).removeprefix("torch.")
        for key, entry in stored.items()
        if isinstance(entry, TensorStorageMetadata) and not key.startswith("optimizer.")
    }
    if not dtypes:
        raise DamagedCheckpoint(folder, "it holds no weights")
    return dtypes
