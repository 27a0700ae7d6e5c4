"""Numbers the rows of several files, folders, Hub datasets and slices of them as one sequence."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimerl.data.files import (
    FOREIGN_SUFFIXES,
    TABLE_SUFFIXES,
    Parquet,
    RowFile,
    open_json,
    parse_json,
)
from slimerl.data.folders import list_files
from slimerl.data.hub_rows import SCHEME, HubRows
from slimerl.data.memory_rows import open_rows
from slimerl.data.tables import Table
from slimerl.types.errors import UsageError


class BadRow(ValueError):
    """Says what is wrong with a row. `Rows` adds where the row is."""


class MissingKey(BadRow):
    def __init__(self, option: str, key: str, row: dict[str, Any]) -> None:
        super().__init__(f"no value for {option} {key!r}")
        self.row = row


@dataclass(frozen=True)
class Part:
    """Holds the selected rows of one file."""

    file: RowFile
    rows: range


class Rows[T]:
    """Gives each row by its number, after `convert(row, padded)` has checked it and made a value of it.

    `padded` is true for a format with a schema, which pads each object with the keys of other rows, as nulls.
    """

    def __init__(self, parts: list[Part], convert: Callable[[dict[str, Any], bool], T]) -> None:
        self._convert = convert
        self._parts = parts
        self._starts = [0, *itertools.accumulate(len(part.rows) for part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self._read(part.file, part.rows) for part in self._parts)

    def __getitem__(self, number: int) -> T:
        file, row = self._locate(number)
        (value,) = self._read(file, range(row, row + 1))
        return value

    def where(self, number: int) -> str:
        file, row = self._locate(number)
        return file.where(row)

    def keys_of(self, number: int) -> list[str]:
        """List the keys of a row, as an error about a missing key does."""
        file, row = self._locate(number)
        (written,) = file.read(range(row, row + 1))
        return _keys(file, written)

    def _locate(self, number: int) -> tuple[RowFile, int]:
        if not 0 <= number < len(self):
            raise IndexError(f"row {number} of {len(self)}")
        index = bisect.bisect_right(self._starts, number) - 1
        part = self._parts[index]
        return part.file, part.rows[number - self._starts[index]]

    def _read(self, file: RowFile, rows: range) -> Iterator[T]:
        padded = bool(file.columns)
        for number, row in zip(rows, file.read(rows), strict=True):
            try:
                if not isinstance(row, dict):
                    raise BadRow(f"a row must be an object with keys, but this is {row!r:.60}")
                yield self._convert(row, padded)
            except MissingKey as error:
                keys = ", ".join(map(repr, _keys(file, error.row)[:50])) or "none"
                raise UsageError(f"{file.where(number)}: {error}; the row's keys are {keys}") from None
            except BadRow as error:
                raise UsageError(f"{file.where(number)}: {error}") from None


def lookup(row: dict[str, Any], key: str) -> Any:
    """Return the value under a key, or None. A column whose name holds dots wins over a nested one."""
    if key in row or "." not in key:
        return row.get(key)
    value: Any = row
    for step in key.split("."):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict):
            value = value.get(step)
        else:
            return None
    return value


def embedded(key: str, value: Any, kind: Any, expected: str) -> Any:
    """Check that the value is of type `kind` or None, and return it.

    Text is parsed first, since a column of objects with differing keys is often stored as JSON text.
    """
    if isinstance(value, str):
        try:
            value = parse_json(value) if value.strip() else None
        except ValueError as error:
            raise BadRow(f"{key!r} must be {expected}, or that as JSON text, but is {error}") from None
    if value is not None and not isinstance(value, kind):
        raise BadRow(f"{key!r} must be {expected}, but is {value!r:.60}")
    return value


def _keys(file: RowFile, row: dict[str, Any]) -> list[str]:
    """List a row's keys that have a value, and then the file's columns that were not loaded."""
    unread = [name for name in file.columns if name not in row]
    return [*_dotted_keys(row), *unread]


def _dotted_keys(row: dict[str, Any]) -> Iterator[str]:
    for key, value in row.items():
        if value is not None:
            yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in value if value[inner] is not None)


def parts_of_files(paths: Sequence[str], keys: Sequence[str], evaluation: bool) -> list[Part]:
    """Open these files, folders, Hub datasets or slices. `keys` will be looked up in their rows."""
    return [part for path in paths for part in _open(path, keys, evaluation)]


def parts_of_objects(rows: Any, name: str, keys: Sequence[str]) -> list[Part]:
    """Open a list of dicts or a Dataset, which errors will call by `name`."""
    file = open_rows(rows, name, keys)
    return [Part(file, range(len(file)))]


def _open(spec: str, keys: Sequence[str], evaluation: bool) -> list[Part]:
    path, wanted = _split_slice(spec)
    try:
        if path.startswith(SCHEME):
            files: list[RowFile] = [HubRows(path, keys, evaluation)]
        else:
            files = [_open_file(file, keys) for file in list_files(Path(path).expanduser(), evaluation)]
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    total = sum(map(len, files))
    start, stop, _ = wanted.indices(total)
    if start >= stop:
        raise UsageError(f"{spec} selects none of its {total} rows" if total else f"{path} has no rows")
    parts = []
    for file in files:
        rows = range(max(start, 0), min(stop, len(file)))
        if rows:
            parts.append(Part(file, rows))
        start -= len(file)
        stop -= len(file)
    return parts


def _open_file(path: Path, keys: Sequence[str]) -> RowFile:
    """Open one file. From Parquet, only the columns that `keys` reach into are loaded."""
    suffix = path.suffix.lower()
    if suffix in FOREIGN_SUFFIXES:
        raise UsageError(f"{path}: {path.suffix} files are not read; save it as JSONL, JSON, Parquet or CSV")
    if suffix == ".parquet":
        return Parquet(path, keys)
    if suffix in TABLE_SUFFIXES:
        return Table(path, keys)
    return open_json(path)


def _split_slice(spec: str) -> tuple[str, slice]:
    path, found, bounds = spec.rpartition("@[")
    if not found or Path(spec).exists():
        return spec, slice(None)
    match = re.fullmatch(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]", bounds)
    if not match:
        raise UsageError(f"{spec}: a slice is written path@[start:end], with whole numbers and no step")
    start, stop = (int(bound) if bound else None for bound in match.groups())
    return path, slice(start, stop)
