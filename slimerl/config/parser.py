"""Turns a command line, keyword arguments and a --config file into a Config.

It knows slimerl's own options. The caller may hand it rules for other flags, as compat/ does for slime's.
"""

import json
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import ValidationError

from slimerl.config.flags import Flags, Words, only_word, read_yaml, split_flags
from slimerl.config.model_args import MODEL_FLAGS
from slimerl.config.options import OPTIONS, SECTIONS, Config, flag
from slimerl.config.spelling import suggestion
from slimerl.config.unique_keys import parse_json
from slimerl.types.errors import UsageError

SERVER_PREFIX = "sglang-"


@dataclass(frozen=True)
class Translation:
    """What a rule makes of a flag."""

    flags: Flags
    """The flags that take its place."""
    note: str | None = None
    """What to tell the user about the change."""
    drops: Words = ()
    """Other flags that the user gave, and that no longer apply. Only a rule that overrides flags has any."""


class Rule:
    """A rule says what becomes of a flag, or of a value, that is not slimerl's own."""

    overrides_flags: ClassVar[bool] = False
    """Whether the flags that the rule makes win over the flags that the user gave."""

    def apply(self, name: str, flags: Flags) -> Translation:
        """Translate the flag `name`, or raise UsageError. `flags` holds all that were given."""
        raise NotImplementedError


type Rules = Mapping[str, Rule]  # by a flag's name, or by the start of names followed by *


@dataclass(frozen=True)
class _Given:
    """All that the user gave, before any of it is checked."""

    flags: Flags
    unset: list[str]
    """The names that a keyword or a YAML file set to false or null, which makes no flag."""
    plugin_values: dict[str, Any]
    """The keys of --custom-config-path that are not options."""


def parse(
    argv: Sequence[str] = (), options: Mapping[str, Any] | None = None, rules: Rules | None = None
) -> Config:
    """Return the Config of these flags and keyword options, or raise UsageError.

    Keyword options win over flags, and flags win over the --config file.
    """
    rules = rules or {}
    given = _gather(argv, options or {})
    flags, notes = translate(given.flags, rules)
    _check_unset_names(given.unset, rules)
    fields = _sort_into_sections(flags, rules)
    fields["notes"] = notes
    fields["plugin_values"] = given.plugin_values
    fields["unset_server_flags"] = [
        name.removeprefix(SERVER_PREFIX) for name in given.unset if name.startswith(SERVER_PREFIX)
    ]
    return _validate(fields)


def translate(flags: Flags, rules: Rules) -> tuple[Flags, list[str]]:
    """Return the flags in slimerl's terms, and a note about each one that was changed or dropped."""

    def goes_last(name: str) -> bool:
        rule = _rule_for(name, rules)
        return rule is not None and rule.overrides_flags

    translated: Flags = {}
    notes = []
    for name in sorted(flags, key=goes_last):
        rule = _rule_for(name, rules)
        if rule is None:
            translated[name] = flags[name]
            continue
        translation = rule.apply(name, flags)
        translated |= translation.flags
        for dropped in translation.drops:
            translated.pop(dropped, None)
        if translation.note:
            notes.append(translation.note)
    return translated, notes


def _rule_for(name: str, rules: Rules) -> Rule | None:
    if name in rules:
        return rules[name]
    for pattern, rule in rules.items():
        if pattern.endswith("*") and name.startswith(pattern.removesuffix("*")):
            return rule
    return None


def _gather(argv: Sequence[str], options: Mapping[str, Any]) -> _Given:
    """Merge the flags, the keyword options and the files of options that they name."""
    flags = split_flags(argv) | _as_flags(options)
    unset = _unset_names(options)
    if "config" in flags:
        from_file = read_yaml("--config", only_word("config", flags.pop("config")))
        flags = _as_flags(from_file) | flags
        unset += _unset_names(from_file)
    plugin_values = {}
    if "custom-config-path" in flags:
        custom = read_yaml(
            "--custom-config-path", only_word("custom-config-path", flags["custom-config-path"])
        )
        flags |= _as_flags({key: value for key, value in custom.items() if key in OPTIONS})
        plugin_values = {key: value for key, value in custom.items() if key not in OPTIONS}
    return _Given(flags=flags, unset=unset, plugin_values=plugin_values)


def _makes_no_flag(key: str, value: Any) -> bool:
    return value is None or (value is False and key not in OPTIONS)


def _unset_names(options: Mapping[str, Any]) -> list[str]:
    return [key.replace("_", "-") for key, value in options.items() if _makes_no_flag(key, value)]


def _as_flags(options: Mapping[str, Any]) -> Flags:
    """Spell options from Python or YAML as flags, so that all of them are checked in one way."""
    return {
        key.replace("_", "-"): _as_words(value)
        for key, value in options.items()
        if not _makes_no_flag(key, value)
    }


def _as_words(value: Any) -> Words:
    if value is True:
        return ()
    if isinstance(value, list | tuple):
        return tuple(str(item) for item in value)
    if isinstance(value, dict):
        return (json.dumps(value),)
    return (str(value),)


def _check_unset_names(names: Sequence[str], rules: Rules) -> None:
    """Refuse a misspelt name even where its value makes no flag."""
    for name in names:
        option = name.replace("-", "_")
        is_ours = option in OPTIONS or _is_switch(option.removeprefix("no_")) or name == "config"
        is_passed_on = name in MODEL_FLAGS or name.startswith(SERVER_PREFIX)
        if not (is_ours or is_passed_on or _rule_for(name, rules)):
            raise _unknown_flag(name, rules)


def _sort_into_sections(flags: Flags, rules: Rules) -> dict[str, Any]:
    """Return the Config's fields, each with the values of the flags that belong to it."""
    fields: dict[str, Any] = {name: {} for name in (*SECTIONS, "server_flags", "model_flags")}
    for name, words in flags.items():
        option = name.replace("-", "_")
        negated = option.removeprefix("no_")
        if option in OPTIONS:
            fields[OPTIONS[option].section][option] = _value(name, words, OPTIONS[option].value_type)
        elif _is_switch(negated) and not words:
            fields[OPTIONS[negated].section][negated] = False
        elif name.startswith(SERVER_PREFIX):
            expanded = tuple(os.path.expanduser(word) for word in words)
            fields["server_flags"][name.removeprefix(SERVER_PREFIX)] = expanded
        elif name in MODEL_FLAGS:
            fields["model_flags"][name] = words
        else:
            raise _unknown_flag(name, rules)
    return fields


def _is_switch(option: str) -> bool:
    return option in OPTIONS and OPTIONS[option].value_type is bool


def _value(name: str, words: Words, value_type: Any) -> Any:
    """Return a flag's words in the shape of its type. Pydantic then converts and checks them."""
    if value_type is bool and not words:
        return True
    if typing.get_origin(value_type) is tuple:
        return words
    word = only_word(name, words)
    if typing.get_origin(value_type) is not dict:
        return word
    try:
        return parse_json(word)
    except ValueError as error:
        raise UsageError(f"--{name} is not valid JSON: {error}") from None


def _validate(fields: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = flag(str(first["loc"][1]))  # the location is a section, and then an option
        if first["type"] == "missing":
            raise UsageError(f"{name} is required") from None
        raise UsageError(f"{name} {first['input']}: {first['msg']}") from None


def _unknown_flag(name: str, rules: Rules) -> UsageError:
    ours = [option.replace("_", "-") for option in OPTIONS]
    known = [*ours, *MODEL_FLAGS, *rules, "config"]
    return UsageError(f"unknown flag --{name}{suggestion(name, known, '--')}")
