"""Reads from config.json how a checkpoint is quantised, and refuses the forms that the loader cannot read."""

from typing import Any

from slimerl.types.errors import UsageError
from slimerl_megatron.models.family import ConfigJson

PACKED = "pack-quantized"
# What each setting of compressed-tensors may be. None stands for one that is left out.
CHECKPOINT = {
    "format": (PACKED,),
    "quantization_status": (None, "compressed", "frozen"),  # older releases save packed weights as "frozen"
}
GROUP = {"format": (None, PACKED), "input_activations": (None,), "output_activations": (None,)}
WEIGHTS = {
    "num_bits": (4,),
    "type": (None, "int"),
    "symmetric": (None, True),  # otherwise there are zero points
    "strategy": (None, "group", "channel"),
    # These order only the calibration. Under "group", a scale's inputs would not be neighbours.
    "actorder": (None, False, "weight", "static"),
}


def read_quantisation(config: ConfigJson) -> str | None:
    """Return how the checkpoint is quantised: "fp8", "mxfp4", "int4", or None if it is not."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise UsageError(f"config.json: quantization_config={settings!r} is not an object")
    method = settings.get("quant_method")
    if method == "mxfp4" or (method == "fp8" and settings.get("weight_block_size")):
        return str(method)
    if method == "compressed-tensors":
        _check_int4(settings)
        return "int4"
    raise UsageError(
        f"config.json: a quantization_config of {method!r} is not supported, only fp8 with a "
        "weight_block_size, mxfp4, and INT4 by compressed-tensors. Start from the bf16 model"
    )


def _check_int4(settings: ConfigJson) -> None:
    """Refuse all of compressed-tensors' forms but weights alone, packed as symmetric INT4."""
    _allow(settings, CHECKPOINT)
    if settings.get("transform_config"):
        raise _refusal("a transform_config")
    _allow(settings.get("sparsity_config") or {}, {"format": (None, "dense")})
    groups = settings.get("config_groups")
    if not (groups and isinstance(groups, dict)):
        raise _refusal(f"config_groups={groups!r}")
    for group in groups.values():
        _allow(group, GROUP)
        _allow(group.get("weights"), WEIGHTS)


def _allow(settings: Any, allowed: dict[str, Any]) -> None:
    if not isinstance(settings, dict):
        raise _refusal(f"{settings!r} in place of settings")
    for name, values in allowed.items():
        if settings.get(name) not in values:
            raise _refusal(f"{name}={settings.get(name)!r}")


def _refusal(cause: str) -> UsageError:
    return UsageError(
        f"config.json: a quantization_config with {cause} is not supported. Of compressed-tensors' forms, "
        f"only symmetric INT4 weights in the format {PACKED!r} are read. Start from the bf16 model"
    )
