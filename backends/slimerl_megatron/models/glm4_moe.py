"""GLM-4.5 to 4.7: DeepSeek-V3's experts behind plain attention, with RoPE on half of a head."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl_megatron.models import deepseek_v3, llama, qwen2, qwen3
from slimerl_megatron.models.family import ConfigJson, Family

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}


def describe(config: ConfigJson) -> Architecture:
    config = DEFAULTS | config
    dense = llama.describe(config | {"attention_bias": None}, rotary_share=0.5)
    return replace(
        deepseek_v3.with_experts(dense, config),
        qkv_bias=bool(config.get("attention_bias")),
        qk_norm=bool(config.get("use_qk_norm")),
    )


WEIGHTS = (*llama.TRUNK, *llama.MLP, qwen2.BIAS, *qwen3.QK_NORMS, *deepseek_v3.EXPERTS)

FAMILY = Family(
    model_class="Glm4MoeForCausalLM",
    describe=describe,
    weights=WEIGHTS,
    quirks=Quirks(has_draft_layer=True, engine_has_stale_routers=True),
)
