"""The groups of engines in slime's --sglang-config: each has its own size, options and maybe model."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ValidationError

from slimerl.config.architecture import Architecture
from slimerl.config.flags import Flags, read_yaml
from slimerl.config.hub import local_folder, read_architecture
from slimerl.config.options import Config
from slimerl.config.options.base import Options, Positive
from slimerl.types.errors import UsageError


@dataclass(frozen=True)
class FrozenModel:
    """One that gets no weight updates, and only the requests that name it."""

    name: str
    checkpoint: str
    architecture: Architecture


@dataclass(frozen=True)
class EngineGroup:
    gpus: int
    per_engine: int
    flags: Flags = field(default_factory=dict)  # the --sglang-* ones, with its overrides
    frozen: FrozenModel | None = None
    placeholder: bool = False  # it only keeps its GPUs free


class _Group(Options):
    worker_type: Literal["regular", "placeholder", "prefill", "decode"] = "regular"
    num_gpus: Positive
    num_gpus_per_engine: Positive | None = None
    overrides: dict[str, Any] = {}


class _Model(Options):
    name: str
    model_path: str | None = None
    update_weights: bool | None = None
    num_gpus_per_engine: Positive | None = None
    server_groups: list[_Group]


class _File(Options):
    sglang: list[_Model]


def _read_models(config: Config) -> list[_Model]:
    if not (path := config.engine.sglang_config):
        return []
    try:
        return _File.model_validate(read_yaml("--sglang-config", path)).sglang
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(
            f"--sglang-config {path}, {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None


def model_names(config: Config) -> list[str]:
    return [model.name for model in _read_models(config)] or ["default"]


def engine_groups(config: Config) -> list[EngineGroup]:
    """None without --sglang-config."""
    models, groups = _read_models(config), []
    for model in models:
        where, policy = f"--sglang-config, model {model.name}", config.model.hf_checkpoint
        checkpoint, frozen = model.model_path or policy, None
        if sum(each.name == model.name for each in models) > 1:
            raise UsageError(f"{where}: two models have this name")
        if model.update_weights and checkpoint != policy:
            raise UsageError(
                f"{where}: engines that get weight updates serve --hf-checkpoint; drop model_path"
            )
        if model.update_weights is False or checkpoint != policy:
            frozen = FrozenModel(
                model.name, checkpoint, read_architecture(local_folder(checkpoint, weights=False))
            )
        for group in model.server_groups:
            size = (
                group.num_gpus_per_engine
                or model.num_gpus_per_engine
                or config.cluster.rollout_num_gpus_per_engine
            )
            size = 1 if (placeholder := group.worker_type == "placeholder") else size
            if group.worker_type in ("prefill", "decode"):
                raise UsageError(f"{where}: a prefill split is not supported; each engine also decodes")
            if group.num_gpus % size:
                raise UsageError(f"{where}: {group.num_gpus} GPUs do not make whole engines of {size}")
            flags = _flags(config.server_flags, group.overrides)
            groups.append(EngineGroup(group.num_gpus, size, flags, frozen, placeholder))
    if config.engine.sglang_config and all(each.frozen or each.placeholder for each in groups):
        raise UsageError("--sglang-config has no engine for the policy")
    return groups


def _flags(common: Flags, overrides: dict[str, Any]) -> Flags:
    flags = dict(common)
    for key, value in overrides.items():
        name, words = key.replace("_", "-"), value if isinstance(value, list) else [value]
        flags[name] = (
            () if value is True else tuple(json.dumps(x) if isinstance(x, dict) else str(x) for x in words)
        )
        if value is False or value is None:
            del flags[name]
    return flags
