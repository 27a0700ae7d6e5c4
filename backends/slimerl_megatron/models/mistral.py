"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl_megatron.models import llama
from slimerl_megatron.models.family import ConfigJson, Family


def describe(config: ConfigJson) -> Architecture:
    return replace(llama.describe(config), sliding_window=config.get("sliding_window", 4096))


FAMILY = Family("MistralForCausalLM", describe, llama.TRUNK + llama.MLP)
