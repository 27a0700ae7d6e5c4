"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl_megatron.models import deepseek_v3, glm4_moe
from slimerl_megatron.models.family import ConfigJson, Family, require

DEFAULTS = {"q_lora_rank": 768, "routed_scaling_factor": 1.8, "num_key_value_heads": None}


def describe(config: ConfigJson) -> Architecture:
    config = glm4_moe.DEFAULTS | DEFAULTS | config
    layers = config["num_hidden_layers"]
    dense_layers = config["first_k_dense_replace"]
    # transformers reads mlp_layer_types and SGLang reads first_k_dense_replace, so the two must agree.
    in_transformers = config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (layers - 1)
    in_sglang = ["dense"] * dense_layers + ["sparse"] * (layers - dense_layers)
    require({"mlp_layer_types": in_transformers}, mlp_layer_types=in_sglang)
    return deepseek_v3.describe(config)


FAMILY = Family(
    model_class="Glm4MoeLiteForCausalLM",
    describe=describe,
    weights=deepseek_v3.FAMILY.weights,
    quirks=Quirks(has_draft_layer=True, engine_has_stale_routers=True, engine_needs_query_rank=True),
)
