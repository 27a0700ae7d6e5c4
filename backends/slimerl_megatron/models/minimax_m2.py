"""MiniMax-M2: sigmoid-routed experts, one norm over all query heads and one over all key heads."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import SigmoidRouting
from slimerl.config.quirks import Quirks
from slimerl.types.errors import UsageError
from slimerl_megatron.models import llama
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer, require, unstated

DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5_000_000, "num_local_experts": 256}
# transformers always computes these, and SGLang only if config.json says so.
ALWAYS = {"use_qk_norm": True, "use_routing_bias": True, "scoring_func": "sigmoid"}


def describe(config: ConfigJson) -> Architecture:
    stated = DEFAULTS | config
    layers = config["num_hidden_layers"]
    require(config, **ALWAYS, qk_norm_type="per_layer", shared_intermediate_size=0)
    require(config, attn_type_list=[1] * len(config.get("attn_type_list") or ()), sliding_window=None)
    require(config, tie_word_embeddings=False)  # SGLang never ties this head

    # transformers reads only partial_rotary_factor, and SGLang only rotary_dim.
    head_dim = stated["head_dim"]
    rotary_dim = config.get("rotary_dim", head_dim)
    model = llama.describe(stated, rotary_share=rotary_dim / head_dim, mlp="experts")
    if "rotary_dim" in config and model.rotary_dim != rotary_dim:
        raise UsageError(
            f"config.json: partial_rotary_factor={model.rotary_share}, which transformers reads, disagrees "
            f"with rotary_dim={rotary_dim}, which SGLang reads"
        )
    rope = {"rotary_dim": model.rotary_dim, "partial_rotary_factor": model.rotary_share}
    return replace(
        model,
        joint_qk_norm=True,
        experts=stated["num_local_experts"],
        experts_per_token=config["num_experts_per_tok"],
        expert_ffn=config["intermediate_size"],
        sigmoid_routing=SigmoidRouting(groups=1, chosen_groups=1, scale=1.0),
        untrained=tuple(f"model.layers.{layers + i}." for i in range(config.get("num_mtp_modules") or 0)),
        implied_fields=unstated(config, **ALWAYS, **rope),
    )


GATE = "block_sparse_moe.experts.{expert}.w1.weight"
UP = "block_sparse_moe.experts.{expert}.w3.weight"
DOWN = "block_sparse_moe.experts.{expert}.w2.weight"
ROWS = (
    in_layer("self_attention.q_norm_weight", Sharding.ROWS, "self_attn.q_norm.weight"),
    in_layer("self_attention.k_norm_weight", Sharding.ROWS, "self_attn.k_norm.weight"),
    in_layer("pre_mlp_layernorm.weight", Sharding.WHOLE, "post_attention_layernorm.weight"),
    in_layer("mlp.router.weight", Sharding.WHOLE, "block_sparse_moe.gate.weight"),
    in_layer("mlp.router.expert_bias", Sharding.WHOLE, "block_sparse_moe.e_score_correction_bias"),
    in_layer("mlp.experts.linear_fc1.weight", Sharding.ROWS, GATE, UP),
    in_layer("mlp.experts.linear_fc2.weight", Sharding.COLUMNS, DOWN),
)

FAMILY = Family(
    model_class="MiniMaxM2ForCausalLM",
    describe=describe,
    weights=llama.TRUNK + ROWS,
    quirks=Quirks(engine_misplaces_routes=True),
)
