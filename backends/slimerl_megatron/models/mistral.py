"""Mistral: Llama with a sliding window."""

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl_megatron.models import llama
from slimerl_megatron.models.family import ConfigJson, Family


def describe(config: ConfigJson) -> Architecture:
    return llama.describe(config, window=config.get("sliding_window", 4096))


FAMILY = Family(
    model_class="MistralForCausalLM",
    describe=describe,
    weights=llama.TRUNK + llama.MLP,
    quirks=Quirks(takes_transformer_engine=True, engine_ignores_window=True, engine_has_dp_attention=False),
)
