"""The folder of a Hugging Face export: which of its files are ours, and how a new export replaces them.

Other files may share the folder, so an export lists its own in a manifest and removes no others.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from slimerl.types.errors import SlimerlError, writing

MANIFEST, STAGING, CONFIG = ".slimerl-export.json", ".slimerl.incomplete", "config.json"
ADAPTER, TEMPLATES = "adapter", "additional_chat_templates"  # its subfolders
WEIGHTS = re.compile(
    r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
    r"|adapter/adapter_(model\.safetensors|config\.json)"
)
# By name and not by pattern: people upload exports, and keep a file such as hf_token.txt beside a model.
TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(video_pre|pre)?processor_config\.json|tokenizer\.model(\.v\d+\w*)?|(vocab|merges)\.txt|chat_template\.jinja"
    r"|additional_chat_templates/[^/]+\.jinja"
)


def tokenizer_files(folder: Path) -> list[str]:
    return list(filter(TOKENIZER.fullmatch, _listing(folder)))


def foreign_files(folder: Path) -> list[str]:
    """Those that an export would overwrite, or that would be loaded in place of its own."""
    return sorted(set(_model_files(folder)) - _exported_files(folder))


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write into. Its files replace the last export once they are all there."""
    staging = folder / STAGING
    try:
        with writing(folder):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            yield staging
            if foreign := foreign_files(folder):
                raise SlimerlError(f"cannot export to {folder}: no export wrote its {', '.join(foreign)}")
            _swap(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove(folder: Path) -> None:
    """The export, and its folder if that leaves it empty."""
    with contextlib.suppress(OSError):
        for name in (*_exported_files(folder), MANIFEST):
            (folder / name).unlink()
        for empty in (*folder.glob(ADAPTER), *folder.glob(TEMPLATES), folder):
            empty.rmdir()


def _swap(staging: Path, folder: Path) -> None:
    """config.json goes first and comes last, so no mixture of two exports can be loaded."""
    old, new = _exported_files(folder), _listing(staging)
    drafts = {staging / ".both": sorted(old.union(new)), staging / ".new": new}
    for draft, names in drafts.items():
        draft.write_text(json.dumps({"files": names}))
    (staging / ".both").replace(folder / MANIFEST)
    for name in sorted(old, key=lambda name: name != CONFIG):
        (folder / name).unlink()
    for name in sorted(new, key=lambda name: name == CONFIG):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    (staging / ".new").replace(folder / MANIFEST)


def _exported_files(folder: Path) -> set[str]:
    present = set(_model_files(folder))
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (folder / MANIFEST).exists():
            return present.intersection(json.loads((folder / MANIFEST).read_bytes())["files"])
        # An export from before the manifest. transformers ends this file with a newline, and those did not.
        text = (folder / CONFIG).read_text()
        if "dtype" in (config := json.loads(text)) and text == json.dumps(config, indent=2):
            return present
    return set()


def _model_files(folder: Path) -> list[str]:
    return [
        name
        for name in _listing(folder)
        if name in (CONFIG, "generation_config.json") or WEIGHTS.fullmatch(name) or TOKENIZER.fullmatch(name)
    ]


def _listing(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob(f"{ADAPTER}/*"), *folder.glob(f"{TEMPLATES}/*")]
    return sorted(str(path.relative_to(folder)) for path in paths if not path.is_dir())
