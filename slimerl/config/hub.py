"""Finds a Hugging Face checkpoint on disk or on the hub, and reads its architecture."""

import json
import pkgutil
import re
from pathlib import Path
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.types.errors import UsageError

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "tokenizer.model.v*"]
WEIGHT_FILES = ["model*.safetensors"]
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def local_folder(checkpoint: str, weights: bool = True) -> Path:
    """Return the checkpoint's local folder. A hub model is downloaded first, unless it is cached."""
    folder = Path(checkpoint).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", checkpoint):
        raise UsageError(f"the checkpoint folder {checkpoint} does not exist")
    folder = _download(checkpoint, SMALL_FILES, show_progress=False)
    if weights and not _has_all_weights(folder):
        folder = _download(checkpoint, SMALL_FILES + WEIGHT_FILES, show_progress=True)
    return folder


def _download(name: str, patterns: list[str], show_progress: bool) -> Path:
    """Fetch a hub model's files. The hub's client would draw its bars even if it has nothing to fetch."""
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils import tqdm

    class HiddenBar(tqdm):
        def __init__(self, *args: Any, **keywords: Any) -> None:
            super().__init__(*args, **keywords | {"disable": True})

    bar = None if show_progress else HiddenBar
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=bar))
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"{name} is not a folder, and the hub did not provide it: {cause}") from error


def _has_all_weights(folder: Path) -> bool:
    if not (folder / SINGLE).exists() and not (folder / INDEX).exists():
        return False
    return all(file.exists() for file in weight_files(folder))


def is_adapter(folder: Path) -> bool:
    """Tell whether the folder holds an adapter in PEFT's format."""
    return (folder / ADAPTER_CONFIG).exists()


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files that transformers would read. Stray files beside them are ignored."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if (folder / INDEX).exists():
        try:
            names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        except (ValueError, KeyError) as error:
            raise UsageError(f"cannot read {folder / INDEX}: {error!r}") from None
        return [folder / name for name in sorted(names)]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise UsageError(f"{folder} has no .safetensors file, and weights in other formats are not read")


def read_architecture(folder: Path, weights_only: bool = False) -> Architecture:
    """Return the Architecture in the folder's config.json.

    `weights_only` is for a folder that is given beside --hf-checkpoint, and so may lack the vision tower.
    """
    if is_adapter(folder) and not (folder / "config.json").exists():
        raise UsageError(
            f"{folder} holds only an adapter: give it as --load, and its base as --hf-checkpoint"
        )
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {folder / 'config.json'}: {error}") from None
    return architecture_of(config, weights_only)


def architecture_of(config: dict[str, Any], weights_only: bool = False) -> Architecture:
    """Return the Architecture that the contents of a config.json describe."""
    describe = pkgutil.resolve_name("slimerl_megatron.models:describe")
    return describe(config, weights_only)


def model_class(model: Architecture) -> str:
    """Return the name of transformers' class for the model."""
    family = pkgutil.resolve_name("slimerl_megatron.models:FAMILIES")[model.family]
    return family.stand_in_class or family.model_class
