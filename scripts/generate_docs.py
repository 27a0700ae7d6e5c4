"""Writes the files that are generated from the options. Run it after changing a flag.

They are docs/options.md, the tables at the end of docs/migration.md, and slimerl/config/typed_options.py.
"""

import re
import textwrap
import typing
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from slimerl.compat.flags import TOPICS
from slimerl.compat.rules import (
    BuiltIn,
    Cancels,
    Copied,
    Differs,
    LayerCode,
    Ours,
    Refused,
    Renamed,
    RoleFile,
    StepOf,
    Unneeded,
)
from slimerl.config.model_args import MODEL_FLAGS
from slimerl.config.options import OPTIONS, Option
from slimerl.config.parser import Rule
from slimerl.config.reference import described, entry_for, sections
from slimerl.launch.keywords import FUNCTION_KEYWORDS, ROW_KEYWORDS

ROOT = Path(__file__).resolve().parents[1]
MARKER = "<!-- scripts/generate_docs.py writes everything below this line. -->"

INTRODUCTION = """\
# Options

`train.py`, `train_async.py` and `slimerl train` take the same options, and `--help` prints them.

- `--config FILE` reads options from YAML, as in `rollout_batch_size: 32`. Flags win over the file.
- In [Python](python.md), each option is a keyword with underscores for dashes.
- A flag with no value is a switch. `--no-X` turns the switch `--X` off.
- The last of a repeated flag wins. An unknown flag is an error.
- slime's other flags, and Megatron's architecture flags, are in [migration.md](migration.md).

`scripts/generate_docs.py` writes this page from `slimerl/config/options/`.
"""

TYPED_OPTIONS_HEAD = '''\
"""Gives editors and type checkers the options of `slimerl.train`.

scripts/generate_docs.py writes this file from slimerl/config/options/. Do not edit it.
"""

# fmt: off

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class TrainOptions(TypedDict, total=False):
    """The options that `slimerl.train` takes as keywords, besides those that may be Python objects."""

    config: str | PathLike[str] | None
    """YAML file of options, as in rollout_batch_size: 32. Keywords and flags win over it."""
'''


def reference_page() -> str:
    """Return docs/options.md."""
    lines = [INTRODUCTION.rstrip()]
    for title, entries in sections().items():
        lines += ["", f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for entry in entries:
            meaning = flags_as_code(entry.description).replace("|", "\\|")
            lines.append(f"| `{entry.usage}` | {entry.default} | {meaning} |")
    return "\n".join(lines) + "\n"


def migration_page() -> str:
    """Return docs/migration.md: its prose as it stands, and then the tables of slime's flags."""
    prose, _, _ = (ROOT / "docs/migration.md").read_text().partition(MARKER)
    lines = [prose + MARKER]
    for topic, rows in TOPICS.items():
        lines += ["", f"### {topic}", "", "| Flag | Here | Why, or what to use |", "|---|---|---|"]
        for names, rule in rows.items():
            verdict, reason = describe(rule)
            flags = "<br>".join(f"`--{name}`" for name in names)
            lines.append(f"| {flags} | {verdict} | {flags_as_code(reason)} |")
    lines += ["", "### Megatron: architecture", "", "| Flag | Checked against |", "|---|---|"]
    lines += [f"| `--{name}` | `{flag.source}` |" for name, flag in MODEL_FLAGS.items()]
    return "\n".join(lines) + "\n"


def flags_as_code(text: str) -> str:
    """Return Markdown in which each flag is code. What is code already stays as it is."""

    def quote(match: re.Match[str]) -> str:
        return f"`{match[0]}`" if match[0].startswith("--") else match[0]

    return re.sub(r"`[^`]*`|--\w[\w-]*", quote, text)


def describe(rule: Rule) -> tuple[str, str]:
    """Return the verdict on a row of slime's flags, and its reason."""
    match rule:
        case Refused(why):
            return "refused", why
        case Unneeded(why, only) if only:
            return f"not needed if {' or '.join(only)}, else refused", why
        case Unneeded(why):
            return "not needed", why
        case Differs(how):
            return "differs", how
        case RoleFile(why):
            return "honoured", why
        case Renamed(to, value, remark):
            target = f"--{to} {value}" if value else f"--{to}"
            ending = f": {remark}" if remark else ""
            return "honoured", f"taken as `{target}`{ending}"
        case Copied(to, value_of):
            return "honoured", f"taken as --{to}, with the value of --{value_of}"
        case Cancels():
            return "honoured", f"it {rule.described}"
        case StepOf(folder):
            return "honoured", f"that `iter_N` in --{folder} is read"
        case LayerCode(known):
            modules = ", ".join(f"`{module}`" for module in known)
            return (
                "not needed for these modules, else refused",
                f"layers are built from config.json: {modules}",
            )
        case Ours(built_in):
            cases = [_describe_value(value, each) for value, each in built_in.items()]
            return "honoured", "<br>".join(cases) or "one of slimerl's options"
    raise TypeError(f"no description for {rule!r}")


def _describe_value(value: str, built_in: BuiltIn) -> str:
    condition = f" (with --{built_in.needs})" if built_in.needs else ""
    verdict = f"taken as --{built_in.sets}" if built_in.sets else "not needed"
    subject = f"`{value}`" if value else "the flag without a value"
    return f"{subject}{condition} is {verdict}: {built_in.why}"


def typed_options_module() -> str:
    """Return slimerl/config/typed_options.py."""
    lines = [TYPED_OPTIONS_HEAD.rstrip()]
    for name, option in OPTIONS.items():
        if name in FUNCTION_KEYWORDS or name in ROW_KEYWORDS:
            continue  # `train` declares these itself
        text = described(entry_for(name)).replace("\\", "\\\\")
        lines.append(f"    {name}: {_keyword_type(option)}")
        lines += textwrap.wrap(
            f'"""{text}"""',
            width=110,
            initial_indent="    ",
            subsequent_indent="    ",
            break_on_hyphens=False,
        )
    return "\n".join(lines) + "\n"


def _keyword_type(option: Option) -> str:
    """Return the annotation of an option's keyword."""
    annotation = _annotation(option.value_type)
    is_a_path = "expanduser" in repr([option.field.annotation, option.field.metadata])
    if is_a_path and annotation == "str":
        annotation += " | PathLike[str]"
    if option.field.default is None:
        annotation += " | None"
    return annotation


def _annotation(value_type: Any) -> str:
    origin = typing.get_origin(value_type)
    arguments = typing.get_args(value_type)
    if origin is typing.Annotated:
        return _annotation(arguments[0])
    if origin is typing.Literal:
        return "Literal[" + ", ".join(f'"{choice}"' for choice in arguments) + "]"
    if origin is tuple:
        item = _annotation(arguments[0])
        return f"{item} | Sequence[{item}]"
    if origin is dict:
        return f"dict[str, {_annotation(arguments[1])}]"
    return "str" if value_type is SecretStr else value_type.__name__


def pages() -> dict[Path, str]:
    """Return the text of each generated file, by its path."""
    return {
        ROOT / "docs/options.md": reference_page(),
        ROOT / "docs/migration.md": migration_page(),
        ROOT / "slimerl/config/typed_options.py": typed_options_module(),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
