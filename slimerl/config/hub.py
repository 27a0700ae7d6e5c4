"""Finds a Hugging Face checkpoint on disk or on the hub, and reads its architecture."""

import json
import pkgutil
import re
from pathlib import Path

from slimerl.config.architecture import Architecture
from slimerl.errors import UsageError

MODEL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


def local_folder(checkpoint: str, weights: bool = True) -> Path:
    """The folder itself, or a hub model's, downloaded unless the cache has it."""
    if Path(checkpoint).is_dir():
        return Path(checkpoint).resolve()
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", checkpoint):
        raise UsageError(f"the checkpoint folder {checkpoint} does not exist")
    from huggingface_hub import snapshot_download  # slow to import

    try:
        return Path(snapshot_download(checkpoint, allow_patterns=MODEL_FILES if weights else ["config.json"]))
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"{checkpoint} is not a folder, and the hub did not provide it: {cause}") from error


def read_architecture(folder: Path) -> Architecture:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {folder / 'config.json'}: {error}") from None
    return pkgutil.resolve_name("slimerl_megatron.models:describe")(config)
