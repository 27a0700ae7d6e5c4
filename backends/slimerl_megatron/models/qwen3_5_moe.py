"""Qwen3.5-MoE: Qwen3.5 with routed experts, and a shared one behind a gate, in every layer."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl_megatron.models import qwen3_5, qwen3_moe
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer, require


def describe(config: ConfigJson) -> Architecture:
    require(config, norm_topk_prob=True, decoder_sparse_step=1)
    return replace(
        qwen3_5.describe(config | {"intermediate_size": config["moe_intermediate_size"]}, mlp="experts"),
        experts=config["num_experts"],
        experts_per_token=config["num_experts_per_tok"],
        expert_ffn=config["moe_intermediate_size"],
        shared_ffn=config["shared_expert_intermediate_size"],
        shared_gate=True,
    )


GATE, UP, DOWN = (f"mlp.shared_expert.{name}_proj.weight" for name in ("gate", "up", "down"))
SHARED_EXPERT = (
    in_layer("mlp.shared_experts.linear_fc1.weight", Sharding.ROWS, GATE, UP),
    in_layer("mlp.shared_experts.linear_fc2.weight", Sharding.COLUMNS, DOWN),
    in_layer("mlp.shared_experts.gate_weight", Sharding.WHOLE, "mlp.shared_expert_gate.weight"),
)
WEIGHTS = qwen3_5.WEIGHTS + qwen3_5.in_language_model(*qwen3_moe.EXPERTS, *SHARED_EXPERT)

FAMILY = Family("Qwen3_5MoeForConditionalGeneration", describe, WEIGHTS)
