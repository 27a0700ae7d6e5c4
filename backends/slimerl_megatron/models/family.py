"""What a family's file declares, and the parts that families share. Imports no torch."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slimerl.config.architecture import Architecture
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
    """A row of a family's table. Names may contain {layer}, and Hugging Face's also {expert}."""

    megatron: str
    sharding: Sharding
    hugging_face: tuple[str, ...]  # an engine receives these together, in one bucket
    unit: str = ""  # rows of a layer that name the same unit travel together too


@dataclass(frozen=True)
class Family:
    model_class: str
    describe: Callable[[ConfigJson], Architecture]
    weights: tuple[Weight, ...]


def in_layer(megatron: str, sharding: Sharding, *hugging_face: str) -> Weight:
    names = tuple("model.layers.{layer}." + name for name in hugging_face)
    return Weight("decoder.layers.{layer}." + megatron, sharding, names)


def require(config: ConfigJson, **supported: Any) -> None:
    """Refuse a field that is set to something that the trainer does not compute."""
    for name, value in supported.items():
        if config.get(name) is not None and config[name] != value:
            raise UsageError(f"config.json: {name}={config[name]!r} is not supported, only {value!r}")


ROPE_PARAMETERS = {  # required, optional
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), ()),
    "yarn": (
        ("factor",),
        ("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    ),
}


def read_rope(config: ConfigJson) -> tuple[float, dict[str, Any]]:
    """The base and the scaling, from the top level or from rope_parameters."""
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {key: value for key, value in (config.get(field) or {}).items() if value is not None}
    nested = (config.get("rope_parameters") or {}).get("rope_theta")
    if nested and "rope_theta" not in rope and "rope_theta" not in config:
        # transformers and SGLang would silently fall back to a base of 10,000.
        raise UsageError("config.json: rope_scaling hides the rope_theta in rope_parameters; merge the two")
    theta = float(rope.pop("rope_theta", config.get("rope_theta", 10000.0)))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    require(rope, partial_rotary_factor=1.0)
    rope.pop("partial_rotary_factor", None)
    if kind not in (known := list(ROPE_PARAMETERS)):
        raise UsageError(f"config.json: {field} of type {kind!r} is not supported, only {known}")
    required, optional = ROPE_PARAMETERS[kind]
    if missing := set(required) - set(rope):
        raise UsageError(f"config.json: {field} of type {kind!r} lacks {sorted(missing)}")
    if unknown := set(rope) - {*required, *optional}:
        raise UsageError(f"config.json: {sorted(unknown)} in {field} is not supported")
    return theta, {} if kind == "default" else {"rope_type": kind, **rope}
