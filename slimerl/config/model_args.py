"""Megatron's architecture flags."""

from slimerl.config.architecture import Architecture

MODEL_FLAGS: dict[str, object] = {}


def check_model_args(flags: dict[str, tuple[str, ...]], model: Architecture) -> None:
    pass
