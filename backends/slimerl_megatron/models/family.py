"""Defines what a family's file declares, and reads the parts of config.json that families share."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl.types.errors import UsageError

type ConfigJson = dict[str, Any]


class Sharding(enum.Enum):
    """How Hugging Face tensors become one Megatron parameter, and how TP divides it."""

    WHOLE = enum.auto()  # every rank holds all of it
    VOCAB = enum.auto()  # by rows, padded to a multiple of the TP size
    ROWS = enum.auto()  # each tensor by rows, and then stacked
    COLUMNS = enum.auto()
    QKV = enum.auto()  # by key-value head, each after its query heads


@dataclass(frozen=True)
class Weight:
    """A row of a family's table: one Megatron parameter, and the Hugging Face tensors that make it up.

    Names may contain {layer}, and Hugging Face's also {expert}. The parameter has one part for each Hugging
    Face name. Parts with the same name are stacked in that tensor, and so are the experts if the name has
    no {expert}. A part with an empty name is left out.
    """

    megatron: str
    sharding: Sharding
    hugging_face: tuple[str, ...]  # an engine receives these together, in one bucket
    unit: str = ""  # rows of a layer that name the same unit travel together too
    sizes: Callable[[Architecture], Sequence[int]] | None = None  # each part's rows; None for equal parts
    stored: Literal["plain", "transposed", "as a convolution"] = "plain"


@dataclass(frozen=True)
class Family:
    """All that slimerl knows of one kind of model."""

    model_class: str  # transformers' class, which config.json names under "architectures"
    describe: Callable[[ConfigJson], Architecture]
    weights: tuple[Weight, ...]
    exported: tuple[Weight, ...] = ()  # in an export, these replace the rows of the same parameters
    stand_in_class: str = ""  # transformers' class that computes the same, if it lacks `model_class`
    unread_text_fields: tuple[str, ...] = ()  # of text_config; both libraries read them at the top level
    ties_by_default: bool = False  # if the top level of config.json lacks tie_word_embeddings
    quirks: Quirks = field(default_factory=Quirks)


def in_layer(megatron: str, sharding: Sharding, *hugging_face: str, **more: Any) -> Weight:
    """Return a row for a parameter of each decoder layer. The names are relative to the layer."""
    names = tuple("model.layers.{layer}." + name for name in hugging_face)
    return Weight("decoder.layers.{layer}." + megatron, sharding, names, **more)


def renamed(weights: Iterable[Weight], old: str, new: str) -> tuple[Weight, ...]:
    """Return the rows with `old` replaced by `new` in their Hugging Face names."""
    return tuple(
        replace(weight, hugging_face=tuple(name.replace(old, new) for name in weight.hugging_face))
        for weight in weights
    )


def require(config: ConfigJson, **supported: Any) -> None:
    """Refuse a field that is set to something that the trainer does not compute."""
    for name, value in supported.items():
        if config.get(name) is not None and config[name] != value:
            raise UsageError(f"config.json: {name}={config[name]!r} is not supported, only {value!r}")


def unstated(config: ConfigJson, **fields: Any) -> ConfigJson:
    """Return those of the fields that the config does not state with that value."""
    return {name: value for name, value in fields.items() if config.get(name) != value}


@dataclass(frozen=True)
class RopeParameters:
    """The parameters that one type of RoPE scaling takes."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


ROPE_TYPES = {
    "default": RopeParameters(),
    "linear": RopeParameters(required=("factor",)),
    "llama3": RopeParameters(
        required=("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    ),
    "yarn": RopeParameters(
        required=("factor",),
        optional=(
            "original_max_position_embeddings",
            "attention_factor",
            "beta_fast",
            "beta_slow",
            "truncate",
        ),
    ),
}


def read_rope(config: ConfigJson, usual_share: float | None, family_fields: Sequence[str]) -> dict[str, Any]:
    """Return RoPE's fields of an Architecture, from the top level of config.json or from rope_parameters.

    `usual_share` is the part of a head that the family rotates unless config.json says otherwise. It is
    None if the family always rotates the whole head. `family_fields` are parameters that the family reads.
    """
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {key: value for key, value in (config.get(section) or {}).items() if value is not None}
    nested_theta = (config.get("rope_parameters") or {}).get("rope_theta")
    if nested_theta and "rope_theta" not in rope and "rope_theta" not in config:
        # transformers and SGLang would silently fall back to a base of 10,000.
        raise UsageError("config.json: rope_scaling hides the rope_theta in rope_parameters; merge the two")
    theta = float(rope.pop("rope_theta", config.get("rope_theta", 10000.0)))
    rope_type = rope.pop("type", "default")  # the older name of rope_type
    rope_type = rope.pop("rope_type", rope_type)

    if usual_share is None:
        require(config, partial_rotary_factor=1.0)
        require(rope, partial_rotary_factor=1.0)
    share = rope.pop("partial_rotary_factor", config.get("partial_rotary_factor") or usual_share or 1.0)
    if not (isinstance(share, int | float) and 0 < share <= 1):
        raise UsageError(f"config.json: partial_rotary_factor={share!r} is not above 0 and at most 1")

    _check_scaling(section, rope_type, set(rope), family_fields)
    scaling = {} if rope_type == "default" else {"rope_type": rope_type, **rope}
    return {"rope_theta": theta, "rope_scaling": scaling, "rotary_share": share}


def _check_scaling(section: str, rope_type: Any, given: set[str], family_fields: Sequence[str]) -> None:
    """Refuse an unknown type of RoPE scaling, and a missing or unknown parameter of it."""
    supported = list(ROPE_TYPES)
    if rope_type not in supported:
        raise UsageError(f"config.json: {section} of type {rope_type!r} is not supported, only {supported}")
    parameters = ROPE_TYPES[rope_type]
    if missing := set(parameters.required) - given:
        raise UsageError(f"config.json: {section} of type {rope_type!r} lacks {sorted(missing)}")
    if unknown := given - {*parameters.required, *parameters.optional, *family_fields}:
        raise UsageError(f"config.json: {sorted(unknown)} in {section} is not supported")
