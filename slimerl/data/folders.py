"""Picks the files of a dataset's folder, so that no other split is read and no rows are passed over."""

import re
from collections import defaultdict
from pathlib import Path

from slimerl.data.files import FOREIGN_SUFFIXES, SUFFIXES
from slimerl.types.errors import UsageError, log

SPLITS = {  # the words by which the Hub tells a file's split
    "train": "train|training",
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|val|dev",
}
DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def list_files(path: Path, evaluation: bool) -> list[Path]:
    """Of a folder with several splits: train, or for an evaluation test, or else validation."""
    if not path.is_dir():
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a pipe or a device; rows are read more than once, so give a file")
        return [path]
    # Other subfolders are left out: they hold other splits or subsets, which must not be read by accident.
    if not (files := _row_files(path) or _row_files(path / "data")):
        inner = ", ".join(sorted(each.name for each in path.glob("[!.]*") if each.is_dir())[:10])
        advice = f"; name one of its folders: {inner}" if inner else ""
        raise UsageError(f"the folder {path} has no {', '.join(SUFFIXES)} file directly in it{advice}")
    by_split = defaultdict(list)
    for file in files:
        by_split[_split_of(file)].append(file)
    if len(by_split) == 1 or (by_split.keys() == {"train", None} and not evaluation):
        return files
    wanted = next(filter(by_split.get, ("test", "validation") if evaluation else ("train",)), None)
    if wanted is None or None in by_split:
        found = ", ".join(f"{names[0].name} ({split or 'no split'})" for split, names in by_split.items())
        raise UsageError(f"the folder {path} mixes splits: {found}; name the files to read")
    log.info(f"reading only the {wanted} split of {path}")
    return by_split[wanted]


def _row_files(folder: Path) -> list[Path]:
    """Also those of a format that is not read, so that they are refused by name."""
    return sorted(
        each
        for each in folder.glob("[!._]*")
        if each.suffix.lower() in SUFFIXES + FOREIGN_SUFFIXES
        and each.name not in DESCRIPTIONS
        and not each.is_dir()
    )


def _split_of(file: Path) -> str | None:
    name = file.name.lower()
    return next((x for x, words in SPLITS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name)), None)
