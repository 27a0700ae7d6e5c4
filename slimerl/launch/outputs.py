"""Refuses, before anything starts, a run that would write over what it reads or what it did not write."""

import glob
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from slimerl.checkpoint.folders import ITERATION, MANIFEST
from slimerl.config.options import Config, flag
from slimerl.system import export_folder
from slimerl.tracking import tracker
from slimerl.types.errors import UsageError

ROLLOUT_ID = "{rollout_id}"


def is_model_folder(folder: Path) -> bool:
    """One that holds an export beside checkpoints of ours stands for those."""
    return (folder / "config.json").exists() and not any(folder.glob(f"{ITERATION}/{MANIFEST}"))


def check_outputs(config: Config, rollouts: int, writes_weights: bool) -> None:
    options = config.flat()
    folders = {name: options[name] for name in ("save", "save_hf", "run_dir", "update_weight_disk_dir")}
    if dumps := config.debug.save_debug_rollout_data:
        folders["save_debug_rollout_data"] = os.path.dirname(os.path.abspath(dumps))
    for name, folder in folders.items():
        if folder:
            path = Path(folder).resolve()
            nearest = next(each for each in (path, *path.parents) if each.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise UsageError(f"{flag(name)} {options[name]}: {nearest} is not a writable folder")
    sources = {path.resolve(): name for name, path in _sources(config, rollouts)}
    for name, target, kind, files in _targets(config, rollouts, writes_weights):
        if source := sources.get(target.resolve()):
            raise UsageError(f"{flag(name)} would overwrite {flag(source)}, {target}")
        if files:
            raise UsageError(
                f"{flag(name)}: {target} holds {', '.join(files[:5])}, which no {kind} of slimerl wrote; "
                "move that away, or name another folder"
            )


def _targets(
    config: Config, rollouts: int, writes_weights: bool
) -> Iterator[tuple[str, Path, str, list[str]]]:
    """What exists and would be written: its option, its path, its writer, and the foreign files in it."""
    run_dir = config.tracking.run_dir
    if run_dir and (files := tracker.foreign_files(Path(run_dir))):
        yield "run_dir", Path(run_dir), "run", [str(file.relative_to(run_dir)) for file in files]
    for dump in _existing(config.debug.save_debug_rollout_data, rollouts):
        yield "save_debug_rollout_data", dump, "run", []
    if writes_weights:
        for folder in _existing(config.checkpoint.save_hf, rollouts):
            yield "save_hf", folder, "export", export_folder.foreign_files(folder)
        disk = config.weights.update_weight_disk_dir or (run_dir and f"{run_dir}/weights")
        if disk and config.weights.update_weight_transport == "disk":
            for folder in Path(disk).glob("weight_v" + "[0-9]" * 6):
                yield "update_weight_disk_dir", folder, "update", export_folder.foreign_files(folder)


def _sources(config: Config, rollouts: int) -> Iterator[tuple[str, Path]]:
    options = config.flat()
    for name in ("hf_checkpoint", "ref_load", "opd_teacher_load", "load"):
        if options[name] and (name != "load" or is_model_folder(Path(options[name]))):
            yield name, Path(options[name])
    for path in config.data.prompt_data:
        yield "prompt_data", Path(path.partition("@[")[0])
    for dump in _existing(config.debug.load_debug_rollout_data, rollouts):
        yield "load_debug_rollout_data", dump


def _existing(pattern: str | None, rollouts: int) -> list[Path]:
    """Those that a pattern yields for a rollout of this run. A run of none exports the one it loaded."""
    if not pattern:
        return []
    parts = os.path.abspath(pattern).split(ROLLOUT_ID)
    exact = re.compile(r"(0|[1-9]\d*)".join(map(re.escape, parts)))
    matches = map(exact.fullmatch, glob.glob("[0-9]*".join(map(glob.escape, parts))))
    return [Path(m[0]) for m in matches if m and all(int(i) < (rollouts or math.inf) for i in m.groups())]
