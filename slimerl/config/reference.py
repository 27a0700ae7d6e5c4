"""Lists the options from their declarations, for --help and for the manual."""

import json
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
    for title, entries in [("General", general), *sections()]:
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


def sections() -> Iterator[tuple[str, list[Entry]]]:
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
