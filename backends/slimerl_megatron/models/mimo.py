"""MiMo-7B: Qwen2 with a multi-token prediction layer. transformers has no class of its own for it."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import LayerSpec, MtpLayer
from slimerl_megatron.models import qwen2
from slimerl_megatron.models.family import ConfigJson, Family, require, unstated

MTP = MtpLayer(
    spec=LayerSpec(),
    prefix="model.mtp_layers.0.",
    embedding_norm="token_layernorm",
    hidden_norm="hidden_layernorm",
    projection="input_proj",
    final_norm="final_layernorm",
    hidden_first=True,
    blanks_first_embedding=True,
)


def describe(config: ConfigJson) -> Architecture:
    require(config, attention_bias=True, use_mrope=False)
    count = config.get("num_nextn_predict_layers", 1)
    return replace(
        qwen2.describe(config),
        mtp=replace(MTP, count=count) if count else None,
        untrained=("model.mtp_layers.",),
        implied_fields=unstated(config, num_nextn_predict_layers=count),
    )


FAMILY = Family(
    model_class="MiMoForCausalLM",
    stand_in_class=qwen2.FAMILY.model_class,
    describe=describe,
    weights=qwen2.FAMILY.weights,
    quirks=replace(qwen2.FAMILY.quirks, takes_transformer_engine=False, has_draft_layer=True),
)
