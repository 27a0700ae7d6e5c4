"""The supported families, by config.json's model_type. Imports no torch, so that a dry run is quick."""

from slimerl.config.architecture import Architecture
from slimerl.errors import UsageError
from slimerl_megatron.models import llama, mistral, qwen2, qwen3, qwen3_moe
from slimerl_megatron.models.family import ConfigJson, require

FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
}


def describe(config: ConfigJson) -> Architecture:
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        raise UsageError(
            f"config.json: model_type {config.get('model_type')!r} ({config.get('architectures')}) "
            f"is not supported, only {', '.join(FAMILIES)}"
        )
    require(config, architectures=[family.model_class])
    try:
        return family.describe(config)
    except KeyError as error:
        raise UsageError(f"config.json lacks {error}") from None
