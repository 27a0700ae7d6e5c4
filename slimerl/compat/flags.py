"""Reads a command line that may hold slime's and Megatron's flags beside ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from slimerl.compat import megatron_flags, slime_flags
from slimerl.compat.rules import RoleFile, Rule
from slimerl.config.flags import Flags, make_config, read_flags
from slimerl.config.options import Config

TOPICS = slime_flags.TOPICS | megatron_flags.TOPICS

SLIME_FLAGS: dict[str, Rule] = {
    name: rule for rows in TOPICS.values() for names, rule in rows.items() for name in names.split()
}


def parse(argv: Sequence[str] = (), options: Mapping[str, Any] | None = None) -> Config:
    flags, unset, plugin_values = read_flags(argv, options or {})
    flags, notes = translate(flags)
    unset = [name for name in unset if not rule_for(name)]
    return make_config(flags, unset, SLIME_FLAGS, plugin_values=plugin_values, notes=notes)


def translate(flags: Flags) -> tuple[Flags, list[str]]:
    """The flags in our terms and in their order, and one line about each that was changed or dropped."""
    translated: Flags = {}
    notes = []
    last = sorted(flags, key=lambda name: isinstance(rule_for(name), RoleFile))  # the file wins, as in slime
    for name, words in ((name, flags[name]) for name in last):
        rule = rule_for(name)
        replacement, note = rule.apply(name, flags) if rule else ({name: words}, None)
        translated |= replacement
        if note:
            notes.append(note)
    return translated, notes


def rule_for(name: str) -> Rule | None:
    wildcards = (rule for key, rule in SLIME_FLAGS.items() if key.endswith("*") and name.startswith(key[:-1]))
    return SLIME_FLAGS.get(name) or next(wildcards, None)
