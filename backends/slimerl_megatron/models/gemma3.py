"""Gemma 3, for text: GELU, four norms a layer, and windowed and full layers with a RoPE each."""

from dataclasses import replace
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import LayerSpec, WindowedAttention
from slimerl.config.quirks import Quirks
from slimerl.types.errors import UsageError
from slimerl_megatron.models import llama, qwen3
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer, read_rope, renamed, require

# The 4B and larger releases leave most fields to transformers' defaults.
DEFAULTS: ConfigJson = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
FULL = "full_attention"
SLIDING = "sliding_attention"


def describe(config: ConfigJson) -> Architecture:
    config = DEFAULTS | config
    require(config, final_logit_softcapping=None, use_bidirectional_attention=False)
    full_rope, windowed_rope = ropes(config)
    full_rope = {"rope_theta": config["rope_theta"]} | full_rope | (config.get("rope_scaling") or {})
    model = describe_layers(config, layer_types(config, period=positive(config, "sliding_window_pattern")))
    windowed_theta: Any = windowed_rope.get("rope_theta", config["rope_local_base_freq"])
    return replace(
        model,
        **read_rope({"rope_parameters": full_rope}, usual_share=None, family_fields=()),
        windowed=WindowedAttention(model.kv_heads, model.head_dim, float(windowed_theta)),
        attention_scale=positive(config, "query_pre_attn_scalar") ** -0.5,
        zero_centred_norms=True,
    )


def describe_with_tower(config: ConfigJson) -> Architecture:
    return replace(describe(config), untrained=("vision_tower.", "multi_modal_projector."))


def describe_layers(config: ConfigJson, types: list[str]) -> Architecture:
    """Describe what Gemma 3 and Gemma 4 share. The caller adds RoPE."""
    require(config, hidden_activation="gelu_pytorch_tanh", attn_logit_softcapping=None)
    require(config, tie_word_embeddings=True)  # SGLang's Gemma 3 never reads a head of its own
    window = positive(config, "sliding_window")
    read_elsewhere = dict.fromkeys(("hidden_act", "layer_types", "rope_parameters", "rope_scaling"))
    return replace(
        llama.describe(config | read_elsewhere),
        layer_specs=tuple(LayerSpec(window=window if kind == SLIDING else None) for kind in types),
        qk_norm=True,
        post_norms=True,
        gelu=True,
        scaled_embedding=True,
    )


def layer_types(config: ConfigJson, period: int) -> list[str]:
    """Return each layer's type. Unless config.json lists them, the last of each `period` layers is full."""
    count = config["num_hidden_layers"]
    types = config.get("layer_types") or [SLIDING if (i + 1) % period else FULL for i in range(count)]
    if (
        not isinstance(types, list)
        or types.count(FULL) + types.count(SLIDING) != count
        or len(types) != count
    ):
        raise UsageError(f"config.json: layer_types must name {SLIDING} or {FULL} for each of {count} layers")
    return types


def ropes(config: ConfigJson) -> tuple[ConfigJson, ConfigJson]:
    """Return what rope_parameters gives for the full layers, and for those with a window."""
    by_type = config.get("rope_parameters") or {}
    if unknown := by_type.keys() - {FULL, SLIDING}:
        raise UsageError(f"config.json: {sorted(unknown)} in rope_parameters must be under a type of layer")
    windowed = by_type.get(SLIDING) or {}
    require(windowed, rope_type="default", partial_rotary_factor=1.0)  # SGLang never scales these layers
    return by_type.get(FULL) or {}, windowed


def positive(config: ConfigJson, name: str) -> Any:
    """Return a field that must be a number above zero."""
    if type(config[name]) not in (int, float) or config[name] <= 0:
        raise UsageError(f"config.json: {name}={config[name]!r} is not a positive number")
    return config[name]


# Unlike Llama's, the post_attention_layernorm is on attention's output, and not on the MLP's input.
ROWS = (
    *llama.TRUNK,
    *qwen3.QK_NORMS,
    *renamed(llama.MLP, "post_attention_layernorm", "pre_feedforward_layernorm"),
    in_layer("self_attention.post_norm.weight", Sharding.WHOLE, "post_attention_layernorm.weight"),
    in_layer("mlp.post_norm.weight", Sharding.WHOLE, "post_feedforward_layernorm.weight"),
)
QUIRKS = Quirks(
    engine_has_dp_attention=False,
    engine_copies_embedding=True,
    # Such a graph cuts its padding from the queries' first axis, which in SGLang's Gemma 3 is not the tokens.
    # For Gemma 4, SGLang leaves them off wherever it takes images.
    engine_flags={"disable-prefill-cuda-graph": ()},
)

TEXT_FAMILY = Family(model_class="Gemma3ForCausalLM", describe=describe, weights=ROWS, quirks=QUIRKS)
FAMILY = Family(
    model_class="Gemma3ForConditionalGeneration",
    describe=describe_with_tower,
    weights=renamed(ROWS, "model.", "language_model.model."),
    ties_by_default=True,
    quirks=replace(
        QUIRKS,
        engine_takes_adapter=False,  # SGLang would also apply it to the tower's layers
        engine_takes_fp8=False,  # FP8's blocks do not divide the tower's MLPs
        why_text_only="an image's tokens see each other both ways, which a prefix tree's mask cannot say",
    ),
)
