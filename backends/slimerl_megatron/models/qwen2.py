"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl_megatron.models import llama
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer


def describe(config: ConfigJson) -> Architecture:
    return replace(llama.describe(config | {"attention_bias": None}), qkv_bias=True)


BIAS = in_layer("self_attention.linear_qkv.bias", Sharding.QKV, *(f"{name}.bias" for name in llama.QKV))

FAMILY = Family(
    model_class="Qwen2ForCausalLM",
    describe=describe,
    weights=(*llama.TRUNK, *llama.MLP, BIAS),
    quirks=Quirks(
        takes_transformer_engine=True,
        engine_has_dp_attention=False,
        keys_fit_fp8=False,  # some layers' biases are so large that three bits of mantissa hold little else
    ),
)
