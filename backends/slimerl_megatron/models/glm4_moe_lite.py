"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from slimerl.config.architecture import Architecture
from slimerl_megatron.models import deepseek_v3, glm4_moe
from slimerl_megatron.models.family import ConfigJson, Family, require

DEFAULTS = {"q_lora_rank": 768, "routed_scaling_factor": 1.8, "num_key_value_heads": None}


def describe(config: ConfigJson) -> Architecture:
    # transformers reads the one and SGLang the other, and each has a default.
    config = glm4_moe.DEFAULTS | DEFAULTS | config
    dense, layers = config["first_k_dense_replace"], config["num_hidden_layers"]
    kinds = {"mlp_layer_types": config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (layers - 1)}
    require(kinds, mlp_layer_types=["dense"] * dense + ["sparse"] * (layers - dense))
    return deepseek_v3.describe(config)


FAMILY = Family("Glm4MoeLiteForCausalLM", describe, deepseek_v3.FAMILY.weights)
