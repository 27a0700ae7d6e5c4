"""Mistral: Llama with a sliding window."""

from slimerl.config.architecture import Architecture
from slimerl_megatron.models import llama
from slimerl_megatron.models.family import ConfigJson, Family


def describe(config: ConfigJson) -> Architecture:
    return llama.describe(config, window=config.get("sliding_window", 4096))


FAMILY = Family("MistralForCausalLM", describe, llama.TRUNK + llama.MLP)
