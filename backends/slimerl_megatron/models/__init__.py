"""Lists the supported families by config.json's model_type. Imports no torch, so a dry run is quick."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.types.errors import UsageError
from slimerl_megatron.models import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    llama,
    mimo,
    minimax_m2,
    mistral,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    qwen3_vl_moe,
)
from slimerl_megatron.models.family import ConfigJson, Family, require
from slimerl_megatron.models.left_out import refuse_left_out

FAMILIES = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "mimo": mimo.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_vl": qwen3_vl.FAMILY,
    "qwen3_vl_moe": qwen3_vl_moe.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "qwen3_5_moe": qwen3_5_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "glm4": glm4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "kimi_k2": deepseek_v3.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "nemotron_h": nemotron_h.FAMILY,
    "phi3": phi3.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "gemma3_text": gemma3.TEXT_FAMILY,
    "gemma3": gemma3.FAMILY,
    "gemma4": gemma4.FAMILY,
}
# What transformers saves of a vision-language model, after AutoModelForCausalLM has loaded it.
TEXT_ONLY = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
# The fields of config.json that must be positive integers.
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "global_head_dim",
    "num_global_key_value_heads",
    "top_k_experts",
    "rotary_dim",
    "num_experts",
    "num_local_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "n_routed_experts",
    "n_group",
    "topk_group",
    "shared_expert_intermediate_size",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "full_attention_interval",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
    "mamba_num_heads",
    "mamba_head_dim",
    "ssm_state_size",
    "n_groups",
    "mamba_n_groups",
    "conv_kernel",
    "mamba_d_conv",
    "moe_shared_expert_intermediate_size",
    "moe_latent_size",
)


def describe(config: ConfigJson, weights_only: bool = False) -> Architecture:
    """Return the Architecture that a config.json describes, or refuse what the trainer does not compute.

    `weights_only` says that the folder gives only weights: no engine reads this config.
    """
    if not isinstance(config, dict):
        raise UsageError("config.json must hold an object")
    refuse_left_out(config)
    if whole_type := TEXT_ONLY.get(str(config.get("model_type"))):
        if not weights_only:
            raise UsageError(
                f"config.json: model_type {config['model_type']!r} is only the language part of a model. "
                "Give the whole model that it came from as --hf-checkpoint, and this folder as --ref-load"
            )
        return replace(describe(qwen3_5.as_whole_model(config, whole_type)), vision=None)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise UsageError(
            f"config.json: model_type {config.get('model_type')!r} ({config.get('architectures')}) "
            f"is not supported, only {', '.join(FAMILIES)}"
        )
    require(config, architectures=[family.model_class])
    config = _language_model(config, family)
    config = {name: value for name, value in config.items() if value is not None or name not in SIZES}
    for name in SIZES:
        if name in config and not (type(config[name]) is int and config[name] > 0):
            raise UsageError(f"config.json: {name}={config[name]!r} is not a positive integer")
    try:
        model = family.describe(config)
    except KeyError as error:
        raise UsageError(f"config.json lacks {error}") from None
    if model.heads % model.kv_heads:
        raise UsageError("config.json: num_key_value_heads does not divide num_attention_heads")
    return replace(model, quirks=family.quirks)


def _language_model(config: ConfigJson, family: Family) -> ConfigJson:
    """Return the config with the language model's fields, which text_config may hold, at the top level."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    text = {name: value for name, value in text.items() if name not in family.unread_text_fields}
    tied = config.get("tie_word_embeddings", family.ties_by_default)
    if text.get("tie_word_embeddings", tied) != tied:
        raise UsageError("config.json: tie_word_embeddings differs between the top level and text_config")
    return config | text | {"model_type": config["model_type"]}
