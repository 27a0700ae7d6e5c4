"""Reads flags from a command line, and the files that a flag names. config/parser.py gives them meaning."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from slimerl.config.unique_keys import parse_yaml
from slimerl.types.errors import UsageError

type Words = tuple[str, ...]
type Flags = dict[str, Words]  # a flag's name, with dashes, and the words after it


def split_flags(argv: Sequence[str]) -> Flags:
    """Return each flag of a command line with the words after it. The last of a repeated flag wins."""
    flags: Flags = {}
    name = None
    for word in argv:
        if word.startswith("--") and word[2:3].isalpha():
            name, equals, value = word.removeprefix("--").partition("=")
            name = name.replace("_", "-")
            flags.pop(name, None)  # a repeat moves to the end, since the order decides between --x and --no-x
            flags[name] = (value,) if equals else ()
        elif name is None:
            hint = f"; did you mean --config {word}?" if word.endswith((".yaml", ".yml")) else ""
            raise UsageError(f"expected a flag, but got {word!r}{hint}")
        else:
            flags[name] += (word,)
    return flags


def only_word(name: str, words: Words) -> str:
    """Return the value of a flag that takes exactly one."""
    if len(words) != 1:
        raise UsageError(f"--{name} takes one value, but got {len(words)}")
    return words[0]


def read_yaml(option: str, path: str) -> dict[str, Any]:
    """Return the names and values in the YAML file that `option` names, with underscores in the names."""
    try:
        content = parse_yaml(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"{option} {path}: {error}") from None
    if not isinstance(content, dict | None):
        raise UsageError(f"{option} {path} must hold names and their values")
    return with_underscores(f"{option} {path}", content or {})


def with_underscores(origin: str, values: Mapping[Any, Any]) -> dict[str, Any]:
    """Spell each key as an option's name. Two spellings of one key are refused, since one would be lost."""
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name in named:
            raise UsageError(f"{origin}: {name!r} is given twice, with dashes and with underscores")
        named[name] = value
    return named


def read_text(option: str, path: str) -> str:
    """Return the text of the file that `option` names."""
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{option} {path}: {error}") from None
