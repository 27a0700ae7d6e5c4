"""The kinds of row in the table of slime's flags: what each does to a flag."""

from dataclasses import dataclass, field

from slimerl.config.flags import Flags, read_yaml
from slimerl.types.errors import UsageError

type Words = tuple[str, ...]
type Outcome = tuple[Flags, str | None]  # the flags that take its place, and a note


@dataclass(frozen=True)
class Refused:
    why: str

    def apply(self, name: str, flags: Flags) -> Outcome:
        raise UsageError(f"--{name} is not supported: {self.why}")


@dataclass(frozen=True)
class Unneeded:
    """With `only`, any other value would change the result, and is refused."""

    why: str
    only: Words = ()

    def apply(self, name: str, flags: Flags) -> Outcome:
        value = " ".join(flags[name])
        if self.only and not any(_same(value, each) for each in self.only):
            given = " ".join([name, *flags[name]])
            raise UsageError(f"--{given} is not supported, only {' or '.join(self.only)}: {self.why}")
        return {}, f"--{name} is not needed: {self.why}"


@dataclass(frozen=True)
class Differs:
    """It is accepted, and the run does something else than slime's would."""

    how: str

    def apply(self, name: str, flags: Flags) -> Outcome:
        return {}, f"--{name} has no effect, and the result may differ from slime's: {self.how}"


@dataclass(frozen=True)
class Renamed:
    """`value` is the new flag's, with VALUE for the old flag's; None makes the new flag a switch."""

    to: str
    value: str | None = "VALUE"
    remark: str = ""

    def apply(self, name: str, flags: Flags) -> Outcome:
        if "VALUE" in (self.value or "") and len(flags[name]) != 1:
            raise UsageError(f"--{name} takes one value, but got {len(flags[name])}")
        words = () if self.value is None else (self.value.replace("VALUE", "".join(flags[name])),)
        if flags.get(self.to, words) != words:
            raise UsageError(f"--{name} sets --{self.to}, which is given another value: keep one of them")
        note = f"--{name} is taken as --{' '.join([self.to, *words])}"
        return {self.to: words}, note + (f": {self.remark}" if self.remark else "")


@dataclass(frozen=True)
class BuiltIn:
    """A value that names what is done here anyway, provided that the flag `needs` is given."""

    why: str
    needs: str = ""
    sets: str = ""  # a switch of ours that takes its place


@dataclass(frozen=True)
class Ours:
    """One of our options, of which some values are dropped."""

    built_in: dict[str, BuiltIn] = field(default_factory=dict)
    follows: str = ""  # another option: this one stays while that names something that is not built in
    goes_with: Words = ()  # further values of that option that are

    def apply(self, name: str, flags: Flags) -> Outcome:
        value = " ".join(flags[name])
        other = " ".join(flags.get(self.follows, ()))
        if value not in self.built_in or (other and other not in {*self.built_in, *self.goes_with}):
            return {name: flags[name]}, None
        known = self.built_in[value]
        if known.needs:
            needed, *words = known.needs.split()
            if flags.get(needed) not in (tuple(words), tuple(words or ["true"])):
                raise UsageError(f"--{name} {value} needs --{known.needs}")
        if known.sets:
            return {known.sets: ()}, f"--{name} {value} is taken as --{known.sets}: {known.why}"
        return {}, f"--{name} {value} is not needed: {known.why}"


@dataclass(frozen=True)
class RoleFile:
    """slime's file of options by role. Both roles share their ranks here, so only the rate may differ."""

    why: str

    def apply(self, name: str, flags: Flags) -> Outcome:
        path = " ".join(flags[name])
        rates: Flags = {}
        try:
            for entry in read_yaml(f"--{name}", path)["megatron"]:
                for key, value in (entry.get("overrides") or {}).items():
                    if key != "lr":
                        raise UsageError(
                            f"--{name} {path}: a role may set only lr, not {key}; give that as a flag"
                        )
                    rates[{"actor": "lr", "critic": "critic-lr"}[entry["role"]]] = (str(value),)
        except (KeyError, TypeError, AttributeError):
            shape = "megatron: [{role: actor or critic, overrides: {lr: RATE}}]"
            raise UsageError(f"--{name} {path} must hold {shape}") from None
        if "lr" in rates and "lr" in flags and "critic-lr" not in flags | rates:
            rates["critic-lr"] = flags["lr"]
        return rates, f"--{name} is taken as {' '.join(f'--{x} {rates[x][0]}' for x in rates) or 'nothing'}"


type Rule = Refused | Unneeded | Differs | Renamed | Ours | RoleFile


def _same(value: str, expected: str) -> bool:
    try:
        return float(value) == float(expected)
    except ValueError:
        return value == expected
