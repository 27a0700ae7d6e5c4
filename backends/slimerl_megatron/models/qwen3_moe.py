"""Qwen3-MoE: Qwen3 with routed experts in every layer."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl_megatron.models import llama, qwen3
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer, require


def describe(config: ConfigJson) -> Architecture:
    require(config, decoder_sparse_step=1, mlp_only_layers=[])
    return replace(
        llama.describe(config, mlp="experts"),
        qk_norm=True,
        experts=config.get("num_local_experts") or config["num_experts"],
        experts_per_token=config["num_experts_per_tok"],
        expert_ffn=config["moe_intermediate_size"],
        normalize_top_k=config.get("norm_topk_prob", False),
    )


GATE = "mlp.experts.{expert}.gate_proj.weight"
UP = "mlp.experts.{expert}.up_proj.weight"
DOWN = "mlp.experts.{expert}.down_proj.weight"
EXPERTS = (
    in_layer("pre_mlp_layernorm.weight", Sharding.WHOLE, "post_attention_layernorm.weight"),
    in_layer("mlp.router.weight", Sharding.WHOLE, "mlp.gate.weight"),
    in_layer("mlp.experts.linear_fc1.weight", Sharding.ROWS, GATE, UP),
    in_layer("mlp.experts.linear_fc2.weight", Sharding.COLUMNS, DOWN),
)

FAMILY = Family(
    model_class="Qwen3MoeForCausalLM",
    describe=describe,
    weights=llama.TRUNK + llama.MLP + qwen3.QK_NORMS + EXPERTS,
    quirks=Quirks(takes_transformer_engine=True),
)
