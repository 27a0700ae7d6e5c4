"""DeepSeek-V3, R1, Kimi-K2 and Moonlight: latent attention, and sigmoid-routed experts with a shared one."""

from dataclasses import replace

from slimerl.config.architecture import Architecture, Latent, SigmoidRouting
from slimerl.types.errors import UsageError
from slimerl_megatron.models import llama, qwen3_5_moe, qwen3_moe
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, Weight, in_layer, renamed, require

DEFAULTS = {"q_lora_rank": 1536, "routed_scaling_factor": 2.5}
DEFAULTS |= {"n_group": 8, "topk_group": 4, "first_k_dense_replace": 3}


def describe(config: ConfigJson) -> Architecture:
    config, heads = DEFAULTS | config, config["num_attention_heads"]
    require(config, num_key_value_heads=heads, rope_interleave=True)
    width = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    model = llama.describe(config, rope_fields=("mscale", "mscale_all_dim"), mixer="latent")
    return replace(
        with_experts(model, config),
        head_dim=width,
        rotary_share=config["qk_rope_head_dim"] / width,
        rope_interleaved=True,
        latent=Latent(config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]),
    )


def with_experts(model: Architecture, config: ConfigJson) -> Architecture:
    require(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, norm_topk_prob=True)
    experts, dense = config["n_routed_experts"], config["first_k_dense_replace"]
    routing = SigmoidRouting(config["n_group"], config["topk_group"], config["routed_scaling_factor"])
    per_group, left = divmod(experts, routing.groups)
    if left or per_group < 2 or routing.chosen_groups > routing.groups:
        raise UsageError(f"config.json: n_group and topk_group do not fit {experts} n_routed_experts")
    return replace(
        model,
        layer_specs=tuple(
            spec if i < dense else replace(spec, mlp="experts") for i, spec in enumerate(model.layer_specs)
        ),
        experts=experts,
        experts_per_token=config["num_experts_per_tok"],
        expert_ffn=config["moe_intermediate_size"],
        sigmoid_routing=routing,
        shared_ffn=config["moe_intermediate_size"] * (config.get("n_shared_experts", 1) or 0),
        untrained=(f"model.layers.{model.layers}.",),  # multi-token prediction
    )


def _row(megatron: str, sharding: Sharding, name: str, unit: str = "") -> Weight:
    return in_layer(f"self_attention.linear_{megatron}", sharding, f"self_attn.{name}.weight", unit=unit)


EXPERTS = (
    *qwen3_moe.EXPERTS,
    *renamed(qwen3_5_moe.SHARED_EXPERT[:2], "shared_expert.", "shared_experts."),
    in_layer("mlp.router.expert_bias", Sharding.WHOLE, "mlp.gate.e_score_correction_bias"),
)
LATENT_ATTENTION = (
    in_layer("input_layernorm.weight", Sharding.WHOLE, "input_layernorm.weight"),
    _row("q_proj.weight", Sharding.ROWS, "q_proj"),
    # SGLang joins these two if they come in one call, and otherwise drops them without a word.
    _row("q_down_proj.weight", Sharding.WHOLE, "q_a_proj", unit="down"),
    _row("kv_down_proj.weight", Sharding.WHOLE, "kv_a_proj_with_mqa", unit="down"),
    _row("q_up_proj.layer_norm_weight", Sharding.WHOLE, "q_a_layernorm"),
    _row("q_up_proj.weight", Sharding.ROWS, "q_b_proj"),
    _row("kv_up_proj.layer_norm_weight", Sharding.WHOLE, "kv_a_layernorm"),
    _row("kv_up_proj.weight", Sharding.ROWS, "kv_b_proj"),
)

FAMILY = Family("DeepseekV3ForCausalLM", describe, llama.TRUNK + llama.MLP + LATENT_ATTENTION + EXPERTS)
