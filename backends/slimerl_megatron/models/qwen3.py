"""Qwen3: Llama with a norm on each query and key head."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl_megatron.models import llama
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer


def describe(config: ConfigJson) -> Architecture:
    return replace(llama.describe({"head_dim": 128} | config), qk_norm=True)


QK_NORMS = (
    in_layer("self_attention.q_layernorm.weight", Sharding.WHOLE, "self_attn.q_norm.weight"),
    in_layer("self_attention.k_layernorm.weight", Sharding.WHOLE, "self_attn.k_norm.weight"),
)

FAMILY = Family(
    model_class="Qwen3ForCausalLM",
    describe=describe,
    weights=llama.TRUNK + llama.MLP + QK_NORMS,
    quirks=Quirks(takes_transformer_engine=True),
)
