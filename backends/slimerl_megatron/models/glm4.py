"""GLM-4: Qwen2 with a norm after attention and after the MLP, and RoPE on neighbours in half of a head."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl_megatron.models import llama, qwen2
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer, renamed

DEFAULTS = {"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1.5625e-07, "attention_bias": True}


def describe(config: ConfigJson) -> Architecture:
    config = DEFAULTS | config
    return replace(
        llama.describe(config | {"attention_bias": None}, rotary_share=0.5),
        qkv_bias=bool(config["attention_bias"]),
        rope_interleaved=True,
        joined_gate_and_up=True,
        post_norms=True,
    )


MLP = renamed(renamed(llama.MLP, ".up_proj", ".gate_up_proj"), ".gate_proj", ".gate_up_proj")
POST_NORMS = (
    in_layer("self_attention.post_norm.weight", Sharding.WHOLE, "post_self_attn_layernorm.weight"),
    in_layer("mlp.post_norm.weight", Sharding.WHOLE, "post_mlp_layernorm.weight"),
)

FAMILY = Family(
    model_class="Glm4ForCausalLM",
    describe=describe,
    weights=(*llama.TRUNK, *MLP, *POST_NORMS, qwen2.BIAS),
    quirks=Quirks(engine_has_dp_attention=False),
)
