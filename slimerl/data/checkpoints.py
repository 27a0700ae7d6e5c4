"""The --save folder: which checkpoints it holds, and how a new one becomes visible all at once.

latest_checkpointed_iteration.txt          the rollout id; written last
iter_0000007/                              the trainer's files, and slimerl.json, which lists them
rollout/global_dataset_state_dict_7.pt     the data position, pending groups and random state
"""

import json
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimerl.errors import UsageError

FORMAT_VERSION = 1
TRACKER, MANIFEST = "latest_checkpointed_iteration.txt", "slimerl.json"
OWNER = "slimerl.owner"  # tells a checkpoint of ours that lost its manifest from another program's


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    rollout_id: int  # the last one trained
    steps: int  # optimizer steps so far
    run_id: str

    def data_state(self) -> dict[str, Any]:
        import torch

        path = _data_file(self.folder.parent, self.rollout_id)
        try:
            return torch.load(path, weights_only=True)
        except Exception as error:
            raise UsageError(f"the checkpoint is damaged: cannot read {path}: {error}") from None


def latest_folder(root: Path) -> Path | None:
    """The newest Megatron checkpoint in or at `root`, ours or slime's."""
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file, but a checkpoint is a folder")
    if any((root / name).exists() for name in (".metadata", MANIFEST, OWNER)) or any(root.glob("*.distcp")):
        return root
    if not (root / TRACKER).exists():
        complete = sorted(root.glob("iter_" + "[0-9]" * 7))  # a first save may die just before its tracker
        return complete[-1] if complete else None
    name = (root / TRACKER).read_text("utf-8-sig", "replace").strip()
    folder = root / (f"iter_{int(name):07}" if name.isdecimal() else "release")
    if not re.fullmatch(r"\d+|release", name) or not folder.is_dir():
        raise UsageError(
            f"the checkpoint in {root} is damaged: {TRACKER} says {name[:40]!r}, which is not there"
        )
    if not (folder / ".metadata").exists():
        raise UsageError(
            f"the checkpoint {folder} is damaged, or not in torch_dist format: it has no .metadata"
        )
    return folder


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """None if another program wrote the folder."""
    if not (folder / MANIFEST).exists():
        if (folder / OWNER).exists():
            raise UsageError(f"the checkpoint {folder} is damaged: {MANIFEST} is missing")
        return None
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} has format version {manifest['format_version']}: upgrade slimerl")
        for name, size in manifest["files"].items():
            if (found := (folder / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes, not {size}")
        checkpoint = Checkpoint(folder, manifest["rollout_id"], manifest["steps"], manifest["run_id"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"the checkpoint {folder} is damaged: {error}") from None
    checkpoint.data_state()  # now, and not once the models are loaded
    return checkpoint


def begin(root: Path, rollout_id: int) -> Path:
    """A fresh folder for the trainer's files, which no reader looks at."""
    for debris in root.glob("iter_*.incomplete"):
        shutil.rmtree(debris)
    staging = root / f"iter_{rollout_id:07}.incomplete"
    staging.mkdir(parents=True)
    (staging / OWNER).touch()
    return staging


def commit(checkpoint: Checkpoint, data_state: dict[str, Any], keep: int | None) -> None:
    """`checkpoint.folder` is the one from `begin`. Older ones go only once this one is safe."""
    import torch

    staging, root = checkpoint.folder, checkpoint.folder.parent
    data_file = _data_file(root, checkpoint.rollout_id)
    data_file.parent.mkdir(exist_ok=True)
    with data_file.open("wb") as file:  # given a path, torch would hide the cause of a failure
        torch.save(data_state, file)
    files = [path for path in staging.rglob("*") if path.is_file()]
    manifest = {
        "format_version": FORMAT_VERSION,
        "rollout_id": checkpoint.rollout_id,
        "steps": checkpoint.steps,
        "run_id": checkpoint.run_id,
        "files": {str(path.relative_to(staging)): path.stat().st_size for path in files},
    }
    (staging / MANIFEST).write_text(json.dumps(manifest, indent=1))
    (tracker := root / f"{TRACKER}.incomplete").write_text(str(checkpoint.rollout_id))
    sync_files([*staging.rglob("*"), staging, data_file, data_file.parent, tracker])
    final = staging.with_suffix("")
    _remove(final)  # of a save that died before its tracker
    staging.rename(final)
    sync_files([root])
    tracker.replace(root / TRACKER)
    sync_files([root])
    ours = sorted(path.parent for path in root.glob(f"iter_{'[0-9]' * 7}/{MANIFEST}") if path.parent <= final)
    for old in ours[:-keep] if keep else ():
        _remove(old)
        _data_file(root, int(old.name.removeprefix("iter_"))).unlink(missing_ok=True)


def sync_files(paths: Iterable[Path]) -> None:
    """To disk and out of the page cache, which containers count as used memory."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


def _remove(folder: Path) -> None:
    if folder.exists():  # renamed first, so that half a checkpoint is never taken for one
        shutil.rmtree(folder.rename(folder.with_suffix(".old.incomplete")))


def _data_file(root: Path, rollout_id: int) -> Path:
    return root / "rollout" / f"global_dataset_state_dict_{rollout_id}.pt"
