"""What a family's file declares, and the parts that families share. Imports no torch."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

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
    """A row of a family's table. Names may contain {layer}, and Hugging Face's also {expert}.

    The parameter has a part for each Hugging Face name. Parts of one name are stacked in that tensor, and
    so are the experts if the name has no {expert}. A part with an empty name is left out.
    """

    megatron: str
    sharding: Sharding
    hugging_face: tuple[str, ...]  # an engine receives these together, in one bucket
    unit: str = ""  # rows of a layer that name the same unit travel together too
    sizes: Callable[[Architecture], Sequence[int]] | None = None  # the parts' rows, unless they are equal
    stored: Literal["plain", "transposed", "as a convolution"] = "plain"


@dataclass(frozen=True)
class Family:
    model_class: str
    describe: Callable[[ConfigJson], Architecture]
    weights: tuple[Weight, ...]


def in_layer(megatron: str, sharding: Sharding, *hugging_face: str, **more: Any) -> Weight:
    names = tuple("model.layers.{layer}." + name for name in hugging_face)
    return Weight("decoder.layers.{layer}." + megatron, sharding, names, **more)


def renamed(weights: Iterable[Weight], old: str, new: str) -> tuple[Weight, ...]:
    """With a part of Hugging Face's names replaced."""
    return tuple(
        replace(each, hugging_face=tuple(name.replace(old, new) for name in each.hugging_face))
        for each in weights
    )


def require(config: ConfigJson, **supported: Any) -> None:
    """Refuse a field that is set to something that the trainer does not compute."""
    for name, value in supported.items():
        if config.get(name) is not None and config[name] != value:
            raise UsageError(f"config.json: {name}={config[name]!r} is not supported, only {value!r}")


def read_quantisation(config: ConfigJson) -> str | None:
    if not (settings := config.get("quantization_config")):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if method == "mxfp4" or (method == "fp8" and settings.get("weight_block_size")):
        return str(method)
    raise UsageError(
        f"config.json: a quantization_config of {method!r} is not supported, only fp8 with a "
        "weight_block_size, and mxfp4. For INT4 and the others, start from the bf16 model"
    )


ROPE_PARAMETERS = {  # required, optional
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), ()),
    "yarn": (
        ("factor",),
        ("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    ),
}


def read_rope(config: ConfigJson, share: float | None, known: Sequence[str]) -> dict[str, Any]:
    """RoPE's fields of an Architecture, from the top level or from rope_parameters.

    `share` is the family's usual part of a head that is rotated, or None if it rotates all of it.
    `known` are further parameters that the family reads.
    """
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {key: value for key, value in (config.get(field) or {}).items() if value is not None}
    nested = (config.get("rope_parameters") or {}).get("rope_theta")
    if nested and "rope_theta" not in rope and "rope_theta" not in config:
        # transformers and SGLang would silently fall back to a base of 10,000.
        raise UsageError("config.json: rope_scaling hides the rope_theta in rope_parameters; merge the two")
    theta = float(rope.pop("rope_theta", config.get("rope_theta", 10000.0)))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    for place in (config, rope) if share is None else ():
        require(place, partial_rotary_factor=1.0)
    share = rope.pop("partial_rotary_factor", config.get("partial_rotary_factor") or share or 1.0)
    if not (isinstance(share, int | float) and 0 < share <= 1):
        raise UsageError(f"config.json: partial_rotary_factor={share!r} is not above 0 and at most 1")
    if kind not in (kinds := list(ROPE_PARAMETERS)):
        raise UsageError(f"config.json: {field} of type {kind!r} is not supported, only {kinds}")
    required, optional = ROPE_PARAMETERS[kind]
    if missing := set(required) - set(rope):
        raise UsageError(f"config.json: {field} of type {kind!r} lacks {sorted(missing)}")
    if unknown := set(rope) - {*required, *optional, *known}:
        raise UsageError(f"config.json: {sorted(unknown)} in {field} is not supported")
    scaling = {} if kind == "default" else {"rope_type": kind, **rope}
    return {"rope_theta": theta, "rope_scaling": scaling, "rotary_share": share}
