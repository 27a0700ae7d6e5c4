"""The options as --help and as a page of the manual, both from their declarations."""

import json
import re
import textwrap
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import SecretStr
from pydantic.fields import FieldInfo

from slimerl.config.flags import value_type
from slimerl.config.options import SECTIONS, declared_options, flag

PLACEHOLDERS = {bool: "", int: "INT", float: "FLOAT", str: "TEXT", SecretStr: "TEXT", dict: "JSON"}
WIDTH = 100

INTRODUCTION = """\
# Options

`train.py`, `train_async.py` and `slimerl train` take the same options, and `--help` prints them.

- `--config FILE` reads options from YAML, as in `rollout_batch_size: 32`. Flags win over the file.
- A flag with no value is a switch. `--no-X` turns the switch `--X` off.
- The last of a repeated flag wins. An unknown flag is an error.
- slime's other flags, and Megatron's architecture flags, are in [migration.md](migration.md).

`scripts/generate_docs.py` writes this page from `slimerl/config/options/`.
"""


class Entry(NamedTuple):
    usage: str
    default: str  # empty where there is none, or where the description gives it
    description: str


def help_text(program: str) -> str:
    lines = [f"usage: {program} --hf-checkpoint MODEL [--config FILE] [options]"]
    general = [
        Entry("-h, --help", "", "Print this and exit."),
        Entry("--config FILE", "", "YAML file of options, as in rollout_batch_size: 32. Flags win over it."),
    ]
    for title, entries in [("General", general), *_sections()]:
        lines += ["", f"{title}:"]
        for entry in entries:
            default = {"": "", "required": " Required."}.get(entry.default, f" Default: {entry.default}.")
            lines.append(f"  {entry.usage}")
            lines += textwrap.wrap(
                entry.description + default,
                WIDTH,
                initial_indent=" " * 8,
                subsequent_indent=" " * 8,
                break_on_hyphens=False,
            )
    lines += ["", "--no-X turns the switch --X off. For slime's other flags, see docs/migration.md."]
    return "\n".join(lines)


def reference_page() -> str:
    lines = [INTRODUCTION.rstrip()]
    for title, entries in _sections():
        lines += ["", f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{x.usage}` | {x.default} | {flags_as_code(x.description)} |" for x in entries]
    return "\n".join(lines) + "\n"


def flags_as_code(text: str) -> str:
    """Markdown in which the flags that `text` names are code."""
    return re.sub(r"`[^`]*`|(--\w[\w-]*)", lambda match: f"`{match[1]}`" if match[1] else match[0], text)


def _sections() -> Iterator[tuple[str, list[Entry]]]:
    for section, options in SECTIONS.items():
        entries = [_entry(name, field) for owner, name, field in declared_options() if owner == section]
        yield str(options.__doc__), entries


def _entry(name: str, field: FieldInfo) -> Entry:
    usage = f"{flag(name)} {_placeholder(value_type(field))}".rstrip()
    if field.is_required():
        default = "required"
    elif field.default is None or field.default is False or field.default in ((), {}):
        default = ""
    else:
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
    return Entry(usage, default, field.description or "")


def _placeholder(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return "{" + ", ".join(arguments) + "}"
    if origin is typing.Annotated:
        return _placeholder(arguments[0])
    if origin is tuple:
        return _placeholder(arguments[0]) + " ..."
    return PLACEHOLDERS[origin or kind]
