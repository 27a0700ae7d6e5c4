"""Manages the --save folder: which checkpoints it holds, and how a new one becomes visible all at once.

latest_checkpointed_iteration.txt   the rollout id; written last
slimerl.lock                        held by the one job that saves here
iter_0000007/                       the trainer's files, data_state.pt, and slimerl.json, which lists them
best.json, best/                    under --keep-best; see best.py
"""

import contextlib
import json
import re
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from slimerl.checkpoint.best import read_best
from slimerl.checkpoint.frozen import FrozenWeights
from slimerl.checkpoint.origin import Origin
from slimerl.checkpoint.source import ModelSource
from slimerl.system.files import locking, save_tensors, sync_files
from slimerl.types.errors import DamagedCheckpoint, SlimerlError, UsageError, log

FORMAT_VERSION = 5
TRACKER = "latest_checkpointed_iteration.txt"
MANIFEST = "slimerl.json"
LOCK = "slimerl.lock"
OWNER = "slimerl.owner"  # marks a checkpoint as ours, even if its manifest is lost
DATA_STATE = "data_state.pt"  # the data position, pending groups and random state
# The fields of a Checkpoint that its manifest stores. Earlier formats lack some of the optional fields, which
# then take their defaults.
REQUIRED = ("rollout_id", "steps", "run_id", "format_version")
OPTIONAL = ("lora", "frozen", "origin", "groups", "lr_decay_style", "source")
ITERATION = "iter_" + "[0-9]" * 7


@dataclass(frozen=True)
class Checkpoint:
    """One of our checkpoints, as its manifest describes it."""

    folder: Path
    rollout_id: int  # the last rollout that was trained
    steps: int  # optimizer steps so far
    run_id: str
    format_version: int = FORMAT_VERSION
    lora: dict[str, Any] | None = None  # the LoRA flags, if the checkpoint holds only an adapter
    frozen: dict[str, FrozenWeights] = field(default_factory=dict)  # by "base", "reference" or "teacher"
    origin: Origin | None = None  # if the untrained parts do not come from --hf-checkpoint
    groups: int | None = None  # trained so far
    lr_decay_style: str = "linear"  # the default of the releases that did not record it
    source: ModelSource | None = None  # recorded from version 5 on

    def data_state(self) -> dict[str, Any]:
        """Read the data position, the pending groups and the driver's random state."""
        import torch

        path = self.folder / DATA_STATE
        if self.format_version == 1:  # version 1 stores the file beside the folder, or beside a link to it
            path = _version_1_data(self.folder.parent, self.rollout_id)
            beside_target = _version_1_data(self.folder.resolve().parent, self.rollout_id)
            if not path.exists() and beside_target.exists():
                path = beside_target
        try:
            return torch.load(path, weights_only=True)
        except Exception as error:
            raise UsageError(f"the checkpoint is damaged: cannot read {path}: {error}") from None


def groups_after(rollouts: int, batch_size: int, checkpoint: Checkpoint | None) -> int:
    """Count the groups in a run's first `rollouts` rollouts.

    The rollouts before the checkpoint may have had another batch size.
    """
    if checkpoint is None or checkpoint.groups is None:
        return rollouts * batch_size
    return checkpoint.groups + (rollouts - checkpoint.rollout_id - 1) * batch_size


def owning(root: Path) -> contextlib.AbstractContextManager[None]:
    """Keep other jobs from saving in `root`."""
    return locking(root / LOCK, refusal=f"--save {root} is in use: another running job holds its {LOCK}")


def latest_folder(root: Path) -> Path | None:
    """Return the newest Megatron checkpoint in or at `root`, ours or slime's, or None if there is none."""
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file, but a checkpoint is a folder")
    if any((root / name).exists() for name in (".metadata", MANIFEST, OWNER)) or any(root.glob("*.distcp")):
        return root
    if not (root / TRACKER).exists():
        complete = sorted(root.glob(ITERATION))  # the first save may have died before it wrote the tracker
        return complete[-1] if complete else None
    name = (root / TRACKER).read_text(encoding="utf-8-sig", errors="replace").strip()
    folder = root / (f"iter_{int(name):07}" if name.isdecimal() else "release")
    if not re.fullmatch(r"\d+|release", name) or not folder.is_dir():
        raise DamagedCheckpoint(f"in {root}", f"{TRACKER} says {name[:40]!r}, which is not there")
    if not (folder / ".metadata").exists():
        raise DamagedCheckpoint(folder, "it has no .metadata, or is not in torch_dist format")
    return folder


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """Read the manifest and check the files against it. Return None if another program wrote the folder."""
    if not (folder / MANIFEST).exists():
        if (folder / OWNER).exists():
            raise DamagedCheckpoint(folder, f"{MANIFEST} is missing")
        return None
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} has format version {manifest['format_version']}: upgrade slimerl")
        for name, size in manifest["files"].items():
            found = (folder / name).stat().st_size
            if found != size:
                raise ValueError(f"{name} has {found} bytes, not {size}")
        fields = {key: manifest[key] for key in REQUIRED}
        fields |= {key: manifest[key] for key in OPTIONAL if key in manifest}
        fields["frozen"] = {
            role: FrozenWeights(**record) for role, record in fields.get("frozen", {}).items()
        }
        if fields.get("origin"):
            fields["origin"] = Origin(**fields["origin"])
        if fields.get("source"):
            fields["source"] = ModelSource(**fields["source"])
        checkpoint = Checkpoint(folder, **fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(folder, error) from None
    checkpoint.data_state()  # so that damage shows now, and not once the models are loaded
    return checkpoint


def holds_only_an_adapter(folder: Path) -> bool:
    """Tell from the manifest alone whether the folder is a LoRA run's checkpoint."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return bool(json.loads((folder / MANIFEST).read_bytes()).get("lora"))
    return False


def recorded_origin(folder: Path) -> Origin | None:
    """Return the origin in a checkpoint's manifest, if the checkpoint is ours and has one."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return Origin(**json.loads((folder / MANIFEST).read_bytes())["origin"])
    return None


def begin(root: Path, rollout_id: int) -> Path:
    """Delete what unfinished saves left, and return a fresh folder, which no reader looks at."""
    for debris in (*root.glob(f"{ITERATION}.incomplete"), *root.glob(f"{ITERATION}.old.incomplete")):
        _delete(debris)
    staging = root / f"iter_{rollout_id:07}.incomplete"
    staging.mkdir(parents=True)
    (staging / OWNER).touch()
    return staging


def commit(
    checkpoint: Checkpoint,
    data_state: dict[str, Any],
    keep: int | None,
    spared: Collection[Path] = (),
    retain_interval: int | None = None,
) -> None:
    """Make the folder from `begin` the latest checkpoint. With `keep`, then prune the older ones."""
    staging = checkpoint.folder
    root = staging.parent
    save_tensors(data_state, staging / DATA_STATE)
    _write_manifest(checkpoint)
    tracker = root / f"{TRACKER}.incomplete"
    tracker.write_text(str(checkpoint.rollout_id))
    sync_files([*staging.rglob("*"), staging, tracker])
    final = staging.with_suffix("")
    if final.exists():  # an earlier save died before it wrote the tracker
        if not _may_delete(final, checkpoint.run_id, spared):
            raise SlimerlError(f"cannot save {final}: it holds files that no save of this run wrote")
        _remove(final)
    staging.rename(final)
    sync_files([root])
    tracker.replace(root / TRACKER)
    sync_files([root])
    if keep:
        prune(final, keep, checkpoint.run_id, spared, retain_interval)


def _write_manifest(checkpoint: Checkpoint) -> None:
    folder = checkpoint.folder
    files = [path for path in folder.rglob("*") if path.is_file()]
    manifest = {key: value for key, value in asdict(checkpoint).items() if key in REQUIRED + OPTIONAL}
    manifest["files"] = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def prune(
    latest: Path, keep: int, run_id: str, spared: Collection[Path], retain_interval: int | None = None
) -> None:
    """Delete this run's checkpoints before the last `keep`.

    The best stays. So do those that are spared, and the one after every `retain_interval` rollouts.
    """
    root = latest.parent
    best = read_best(root)
    ours = sorted(path.parent for path in root.glob(f"{ITERATION}/{MANIFEST}") if path.parent <= latest)
    for old in ours[:-keep]:
        rollouts = int(old.name.removeprefix("iter_")) + 1
        is_retained = retain_interval and rollouts % retain_interval == 0
        is_best = best and best.checkpoint == old.name
        if not (is_retained or is_best):
            discard(old, run_id, spared)


def discard(folder: Path, run_id: str, spared: Collection[Path]) -> None:
    """Delete a checkpoint, if this run wrote all of it and it is not spared."""
    if not _may_delete(folder, run_id, spared):
        log.info(f"keeping {folder}: the run reads it, or did not write all of it")
        return
    linked = folder.is_symlink()
    version = json.loads((folder / MANIFEST).read_bytes())["format_version"]
    _remove(folder)
    if version == 1 and not linked:
        _version_1_data(folder.parent, int(folder.name.removeprefix("iter_"))).unlink(missing_ok=True)


def _may_delete(folder: Path, run_id: str, spared: Collection[Path]) -> bool:
    """Tell whether this run wrote every file of a checkpoint, and will not read it again."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        listed = {MANIFEST, *manifest["files"]}
        if manifest["run_id"] != run_id or folder.resolve() in spared:
            return False
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False
    return all(str(path.relative_to(folder)) in listed for path in folder.rglob("*") if not path.is_dir())


def _remove(folder: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a half-deleted folder is never loaded."""
    _delete(folder.rename(folder.with_suffix(".old.incomplete")))


def _delete(folder: Path) -> None:
    """Delete a folder. If it is a link, delete only the link."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)


def _version_1_data(root: Path, rollout_id: int) -> Path:
    return root / "rollout" / f"global_dataset_state_dict_{rollout_id}.pt"
