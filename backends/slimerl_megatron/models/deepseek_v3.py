"""DeepSeek-V3, R1, Kimi-K2 and Moonlight: latent attention, and sigmoid-routed experts with a shared one."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import Latent, MtpLayer, SigmoidRouting
from slimerl.config.quirks import Quirks
from slimerl.types.errors import UsageError
from slimerl_megatron.models import llama, qwen3_5_moe, qwen3_moe
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, Weight, in_layer, renamed, require

DEFAULTS = {
    "q_lora_rank": 1536,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
}


def describe(config: ConfigJson) -> Architecture:
    config = DEFAULTS | config
    require(config, num_key_value_heads=config["num_attention_heads"], rope_interleave=True)
    width = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    model = llama.describe(config, rope_fields=("mscale", "mscale_all_dim"), mixer="latent")
    return replace(
        with_experts(model, config),
        head_dim=width,
        rotary_share=config["qk_rope_head_dim"] / width,
        rope_interleaved=True,
        latent=Latent(
            query_rank=config["q_lora_rank"], kv_rank=config["kv_lora_rank"], value_dim=config["v_head_dim"]
        ),
    )


def with_experts(model: Architecture, config: ConfigJson) -> Architecture:
    """Return the model with DeepSeek's experts in every layer after its first, dense ones."""
    routing = read_routing(config)
    dense_layers = config["first_k_dense_replace"]
    dense_specs = model.layer_specs[:dense_layers]
    expert_specs = tuple(replace(spec, mlp="experts") for spec in model.layer_specs[dense_layers:])
    shared_experts = config.get("n_shared_experts", 1) or 0
    return replace(
        model,
        layer_specs=dense_specs + expert_specs,
        experts=config["n_routed_experts"],
        experts_per_token=config["num_experts_per_tok"],
        expert_ffn=config["moe_intermediate_size"],
        sigmoid_routing=routing,
        shared_ffn=config["moe_intermediate_size"] * shared_experts,
        mtp=_mtp_layer(model, count=config.get("num_nextn_predict_layers")),
        untrained=(f"model.layers.{model.layers}.",),  # multi-token prediction
    )


def read_routing(config: ConfigJson) -> SigmoidRouting:
    """Describe DeepSeek's router."""
    require(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, norm_topk_prob=True)
    experts = config["n_routed_experts"]
    routing = SigmoidRouting(
        groups=config["n_group"], chosen_groups=config["topk_group"], scale=config["routed_scaling_factor"]
    )
    per_group, remainder = divmod(experts, routing.groups)
    if remainder or per_group < 2 or routing.chosen_groups > routing.groups:
        raise UsageError(f"config.json: n_group and topk_group do not fit {experts} n_routed_experts")
    return routing


def _mtp_layer(model: Architecture, count: int | None) -> MtpLayer | None:
    """Describe the multi-token prediction layer, which is stored as one more layer of experts."""
    if not count:
        return None
    return MtpLayer(
        spec=replace(model.layer_specs[-1], mlp="experts"),
        count=count,
        prefix=f"model.layers.{model.layers}.",
        embedding_norm="enorm",
        hidden_norm="hnorm",
        projection="eh_proj",
        final_norm="shared_head.norm",
        embedding_copy="embed_tokens",
        head_copy="shared_head.head",
    )


def _row(megatron: str, sharding: Sharding, name: str, unit: str = "") -> Weight:
    return in_layer(f"self_attention.linear_{megatron}", sharding, f"self_attn.{name}.weight", unit=unit)


EXPERTS = (
    *qwen3_moe.EXPERTS,
    *renamed(qwen3_5_moe.SHARED_EXPERT, "shared_expert.", "shared_experts."),
    in_layer("mlp.router.expert_bias", Sharding.WHOLE, "mlp.gate.e_score_correction_bias"),
)
LATENT_ATTENTION = (
    in_layer("input_layernorm.weight", Sharding.WHOLE, "input_layernorm.weight"),
    _row("q_proj.weight", Sharding.ROWS, "q_proj"),
    # SGLang joins these two if they come in one call, and otherwise silently drops them.
    _row("q_down_proj.weight", Sharding.WHOLE, "q_a_proj", unit="down"),
    _row("kv_down_proj.weight", Sharding.WHOLE, "kv_a_proj_with_mqa", unit="down"),
    _row("q_up_proj.layer_norm_weight", Sharding.WHOLE, "q_a_layernorm"),
    _row("q_up_proj.weight", Sharding.ROWS, "q_b_proj"),
    _row("kv_up_proj.layer_norm_weight", Sharding.WHOLE, "kv_a_layernorm"),
    _row("kv_up_proj.weight", Sharding.ROWS, "kv_b_proj"),
)

FAMILY = Family(
    model_class="DeepseekV3ForCausalLM",
    describe=describe,
    weights=llama.TRUNK + llama.MLP + LATENT_ATTENTION + EXPERTS,
    quirks=Quirks(has_draft_layer=True),
)
