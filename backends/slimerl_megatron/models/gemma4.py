"""Gemma 4, for text: Gemma 3 with wider heads in its full layers, capped logits, and maybe experts."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import WindowedAttention
from slimerl.types.errors import UsageError
from slimerl_megatron.models import gemma3, qwen3_5
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer, require
from slimerl_megatron.models.gemma3 import FULL, SLIDING, positive
from slimerl_megatron.models.left_out import refuse_left_out

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "attention_k_eq_v": False,
}
ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
TOWERS = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")


def describe(config: ConfigJson) -> Architecture:
    config = DEFAULTS | config | {"rope_parameters": config.get("rope_parameters") or ROPES}
    refuse_left_out(config)
    require(config, attention_k_eq_v=True, use_bidirectional_attention="vision", rope_scaling=None)
    types = [*gemma3.layer_types(config, period=6)[:-1], FULL]  # transformers makes the last layer full
    model = gemma3.describe_layers(config, types)
    full_kv_heads = config["num_global_key_value_heads"]
    if model.kv_heads % full_kv_heads or model.heads % model.kv_heads:
        raise UsageError(
            "config.json: num_global_key_value_heads must divide num_key_value_heads, "
            "and that must divide num_attention_heads"
        )
    full_rope, windowed_rope = gemma3.ropes(config)
    is_capped = config.get("final_logit_softcapping") is not None
    model = replace(
        model,
        kv_heads=full_kv_heads,
        head_dim=config["global_head_dim"],
        rope_theta=float(full_rope["rope_theta"]),
        rope_scaling=_proportional(full_rope),
        windowed=WindowedAttention(model.kv_heads, model.head_dim, float(windowed_rope["rope_theta"])),
        attention_scale=1.0,
        value_norm=True,
        keys_are_values=True,
        scaled_layers=True,
        logit_cap=float(positive(config, "final_logit_softcapping")) if is_capped else None,
        untrained=TOWERS,
    )
    return _with_experts(model, config) if config.get("enable_moe_block") else model


def _proportional(rope: ConfigJson) -> ConfigJson:
    """Return the full layers' RoPE. SGLang would ignore a factor."""
    require({"rope_type": "default"} | rope, rope_type="proportional", factor=1.0)
    share = positive({"partial_rotary_factor": 1.0} | rope, "partial_rotary_factor")
    if share > 1:
        raise UsageError(f"config.json: partial_rotary_factor={share!r} is above 1")
    return {"rope_type": "proportional", "partial_rotary_factor": share}


def _with_experts(model: Architecture, config: ConfigJson) -> Architecture:
    """Put experts beside each layer's MLP, which then serves as a shared expert."""
    return replace(
        model,
        layer_specs=tuple(replace(spec, mlp="experts") for spec in model.layer_specs),
        experts=config["num_experts"],
        experts_per_token=config["top_k_experts"],
        expert_ffn=config["moe_intermediate_size"],
        shared_ffn=model.ffn,
        normed_branches=True,
        # SGLang's recorder of routes knows only this name.
        implied_fields={"text_config": {"num_experts_per_tok": config["top_k_experts"]}},
    )


SHARED = "mlp.shared_experts"
EXPERT = "experts.{expert}"
ROWS = (
    in_layer("output_scale", Sharding.WHOLE, "layer_scalar"),
    in_layer(f"{SHARED}.linear_fc1.layer_norm_weight", Sharding.WHOLE, "pre_feedforward_layernorm.weight"),
    in_layer(f"{SHARED}.linear_fc1.weight", Sharding.ROWS, "mlp.gate_proj.weight", "mlp.up_proj.weight"),
    in_layer(f"{SHARED}.linear_fc2.weight", Sharding.COLUMNS, "mlp.down_proj.weight"),
    in_layer(f"{SHARED}.post_norm.weight", Sharding.WHOLE, "post_feedforward_layernorm_1.weight"),
    in_layer("mlp.router.weight", Sharding.WHOLE, "router.proj.weight"),
    in_layer("mlp.router.input_scale", Sharding.WHOLE, "router.scale"),
    in_layer("mlp.router.expert_scale", Sharding.WHOLE, "router.per_expert_scale"),
    in_layer("mlp.routed_input_norm.weight", Sharding.WHOLE, "pre_feedforward_layernorm_2.weight"),
    in_layer("mlp.routed_output_norm.weight", Sharding.WHOLE, "post_feedforward_layernorm_2.weight"),
    in_layer(
        "mlp.experts.linear_fc1.weight",
        Sharding.ROWS,
        f"{EXPERT}.gate_proj.weight",
        f"{EXPERT}.up_proj.weight",
    ),
    in_layer("mlp.experts.linear_fc2.weight", Sharding.COLUMNS, f"{EXPERT}.down_proj.weight"),
)
# An engine takes one tensor an expert, but transformers reads only the released, stacked form.
STACKED = (
    in_layer("mlp.experts.linear_fc1.weight", Sharding.ROWS, "experts.gate_up_proj", "experts.gate_up_proj"),
    in_layer("mlp.experts.linear_fc2.weight", Sharding.COLUMNS, "experts.down_proj"),
)

FAMILY = Family(
    model_class="Gemma4ForConditionalGeneration",
    describe=describe,
    weights=qwen3_5.in_language_model(*gemma3.ROWS, *ROWS),
    exported=qwen3_5.in_language_model(*STACKED),
    ties_by_default=True,
    quirks=replace(
        gemma3.FAMILY.quirks,
        engine_has_all_to_all=False,
        engine_has_stale_routers=True,
        engine_refuses_flashinfer=True,
        cpu_engine_flags={"attention-backend": ("torch_native",)},
    ),
)
