"""The kinds of row in the table of slime's flags, and what each kind does to a flag."""

from dataclasses import dataclass, field
from pathlib import Path

from slimerl.config.flags import Flags, Words, only_word, read_yaml
from slimerl.config.parser import Rule, Translation
from slimerl.types.errors import UsageError

type Rows = dict[tuple[str, ...], Rule]  # the flags of a row share its rule, and a name may end in *

RATE_FLAGS = {"actor": "lr", "critic": "critic-lr"}


@dataclass(frozen=True)
class Refused(Rule):
    """The flag asks for something that slimerl does not do."""

    why: str

    def apply(self, name: str, flags: Flags) -> Translation:
        raise UsageError(f"--{name} is not supported: {self.why}")


@dataclass(frozen=True)
class Unneeded(Rule):
    """The flag is dropped, since the result is the same without it."""

    why: str
    only: Words = ()
    """The harmless values, if only some are. Any other value would change the result, and is refused."""

    def apply(self, name: str, flags: Flags) -> Translation:
        value = " ".join(flags[name])
        if self.only and not any(_same_value(value, harmless) for harmless in self.only):
            given = _spelt(name, flags[name])
            raise UsageError(f"{given} is not supported, only {' or '.join(self.only)}: {self.why}")
        return Translation({}, f"--{name} is not needed: {self.why}")


@dataclass(frozen=True)
class Differs(Rule):
    """The flag is dropped, and the run does something other than slime's would."""

    how: str

    def apply(self, name: str, flags: Flags) -> Translation:
        return Translation({}, f"--{name} has no effect, and the result may differ from slime's: {self.how}")


@dataclass(frozen=True)
class Renamed(Rule):
    """One of our flags takes the flag's place."""

    to: str
    value: str | None = "VALUE"
    """The new flag's value, in which VALUE stands for the old flag's. None makes the new flag a switch."""
    remark: str = ""

    def apply(self, name: str, flags: Flags) -> Translation:
        words = self._new_words(name, flags[name])
        if flags.get(self.to, words) != words:
            raise UsageError(f"--{name} sets --{self.to}, which is given another value: keep one of them")
        note = f"--{name} is taken as {_spelt(self.to, words)}"
        if self.remark:
            note += f": {self.remark}"
        return Translation({self.to: words}, note)

    def _new_words(self, name: str, words: Words) -> Words:
        if self.value is None:
            return ()
        if "VALUE" in self.value:
            return (self.value.replace("VALUE", only_word(name, words)),)
        return (self.value,)


@dataclass(frozen=True)
class Copied(Rule):
    """The switch stands for another flag, whose value is that of a third."""

    to: str
    value_of: str

    def apply(self, name: str, flags: Flags) -> Translation:
        if self.value_of not in flags:
            raise UsageError(f"--{name} needs --{self.value_of}")
        return Renamed(self.to, only_word(self.value_of, flags[self.value_of])).apply(name, flags)


@dataclass(frozen=True)
class Cancels(Rule):
    """The switch asks for what slimerl does when certain other flags are left out."""

    overrides_flags = True

    others: Words
    effect: str

    def apply(self, name: str, flags: Flags) -> Translation:
        if flags[name]:
            raise UsageError(f"--{name} takes no value, but got {' '.join(flags[name])}")
        return Translation({}, f"--{name} {self.described}", drops=self.others)

    @property
    def described(self) -> str:
        others = " and ".join(f"--{other}" for other in self.others)
        return f"cancels {others}: {self.effect}"


@dataclass(frozen=True)
class StepOf(Rule):
    """The flag chooses one of the checkpoints in the folder that another flag names."""

    overrides_flags = True

    folder: str

    def apply(self, name: str, flags: Flags) -> Translation:
        step = only_word(name, flags[name])
        if not step.isdecimal():
            raise UsageError(f"--{name} takes a whole number, but got {step!r}")
        if self.folder not in flags:
            raise UsageError(f"--{name} needs --{self.folder}")
        path = str(Path(only_word(self.folder, flags[self.folder]), f"iter_{int(step):07}"))
        return Translation({self.folder: (path,)}, f"--{name} is taken as --{self.folder} {path}")


@dataclass(frozen=True)
class LayerCode(Rule):
    """The flag names slime's code for a family's layers, as a module and a function."""

    known: Words
    """The modules of the families that slimerl has."""
    refused: dict[str, str]
    """Why each of these modules has no counterpart."""

    def apply(self, name: str, flags: Flags) -> Translation:
        module = flags[name][0] if flags[name] else ""
        if module in self.known:
            return Translation({}, f"--{name} is not needed: layers are built from config.json")
        why = self.refused.get(
            module, "layers are built from config.json, for the families in docs/models.md"
        )
        raise UsageError(f"{_spelt(name, flags[name])} is not supported: {why}")


@dataclass(frozen=True)
class BuiltIn:
    """A value of one of our options that names something which slimerl does anyway."""

    why: str
    needs: str = ""
    """The name of a flag that must be given too, followed by that flag's value if it takes one."""
    sets: str = ""
    """A switch of ours that is set in place of this value."""


@dataclass(frozen=True)
class Ours(Rule):
    """The flag is one of our options, and its values in `built_in` are dropped."""

    built_in: dict[str, BuiltIn] = field(default_factory=dict)
    follows: str = ""
    """The name of another option. If that option names the user's own function, no value is dropped."""
    goes_with: Words = ()
    """The values of the option `follows` that count as built in, besides the keys of `built_in`."""

    def apply(self, name: str, flags: Flags) -> Translation:
        value = " ".join(flags[name])
        if value not in self.built_in or self._follows_a_users_function(flags):
            return Translation({name: flags[name]})
        built_in = self.built_in[value]
        if built_in.needs and not _is_given(built_in.needs, flags):
            raise UsageError(f"--{name} {value} needs --{built_in.needs}")
        if built_in.sets:
            note = f"--{name} {value} is taken as --{built_in.sets}: {built_in.why}"
            return Translation({built_in.sets: ()}, note)
        return Translation({}, f"{_spelt(name, flags[name])} is not needed: {built_in.why}")

    def _follows_a_users_function(self, flags: Flags) -> bool:
        followed = " ".join(flags.get(self.follows, ()))
        return bool(followed) and followed not in (*self.built_in, *self.goes_with)


@dataclass(frozen=True)
class RoleFile(Rule):
    """The flag names slime's file of options for each role.

    Here the roles share their ranks, so only the learning rate may differ between them.
    """

    overrides_flags = True  # as in slime

    why: str

    def apply(self, name: str, flags: Flags) -> Translation:
        rates = _read_rates(f"--{name}", " ".join(flags[name]))
        critic_has_a_rate = "critic-lr" in flags or "critic-lr" in rates
        if "lr" in rates and "lr" in flags and not critic_has_a_rate:
            rates["critic-lr"] = flags["lr"]  # the file replaces --lr for the actor alone
        taken_as = " ".join(_spelt(rate, words) for rate, words in rates.items())
        return Translation(rates, f"--{name} is taken as {taken_as or 'nothing'}")


def _read_rates(option: str, path: str) -> Flags:
    """Return the learning rates in a file of roles, as flags."""
    rates: Flags = {}
    try:
        for entry in read_yaml(option, path)["megatron"]:
            overrides = entry.get("overrides") or {}
            for key, value in overrides.items():
                if key != "lr":
                    raise UsageError(
                        f"{option} {path}: a role may set only lr, not {key}; give that as a flag"
                    )
                rates[RATE_FLAGS[entry["role"]]] = (str(value),)
    except (KeyError, TypeError, AttributeError):
        shape = "megatron: [{role: actor or critic, overrides: {lr: RATE}}]"
        raise UsageError(f"{option} {path} must hold {shape}") from None
    return rates


def _is_given(needed: str, flags: Flags) -> bool:
    """Tell whether a flag is given. `needed` is a switch's name, or a flag's name and its value."""
    name, _, value = needed.partition(" ")
    if value:
        return flags.get(name) == (value,)
    return flags.get(name) in ((), ("true",))


def _spelt(name: str, words: Words) -> str:
    return " ".join([f"--{name}", *words])


def _same_value(value: str, expected: str) -> bool:
    """Compare two words, as numbers if both are numbers."""
    try:
        return float(value) == float(expected)
    except ValueError:
        return value == expected
