"""Qwen3-VL-MoE: Qwen3-VL with routed experts in every layer, which are stored stacked and transposed."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.quirks import Quirks
from slimerl.types.errors import UsageError
from slimerl_megatron.models import qwen3_5, qwen3_moe, qwen3_vl
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer, require

DEEPSTACK_LAYERS = 3  # SGLang assumes this many


def describe(config: ConfigJson) -> Architecture:
    require(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    model = replace(
        qwen3_vl.describe_layers(config, mlp="experts"),
        experts=config.get("num_local_experts") or config["num_experts"],
        experts_per_token=config["num_experts_per_tok"],
        expert_ffn=config["moe_intermediate_size"],
        transposed_experts=True,
    )
    if model.deepstack_layers != DEEPSTACK_LAYERS:
        raise UsageError(f"config.json: deepstack_visual_indexes must have {DEEPSTACK_LAYERS} entries")
    if model.hidden in (model.expert_ffn, 2 * model.expert_ffn):
        raise UsageError(
            f"config.json: moe_intermediate_size={model.expert_ffn} makes a matrix of the experts square, "
            "and SGLang would transpose it where transformers does not"
        )
    return model


# An engine takes one plain tensor for each expert, and so can be sent only its own. transformers cannot.
FC1 = "mlp.experts.gate_up_proj"
FC2 = "mlp.experts.down_proj"
STACKED_EXPERTS = (
    in_layer("mlp.experts.linear_fc1.weight", Sharding.ROWS, FC1, FC1, stored="transposed"),
    in_layer("mlp.experts.linear_fc2.weight", Sharding.COLUMNS, FC2, stored="transposed"),
)

FAMILY = Family(
    model_class="Qwen3VLMoeForConditionalGeneration",
    describe=describe,
    weights=qwen3_vl.WEIGHTS + qwen3_5.in_language_model(*qwen3_moe.EXPERTS),
    exported=qwen3_5.in_language_model(*STACKED_EXPERTS),
    unread_text_fields=("tie_word_embeddings",),  # transformers saves it as true, whatever the model does
    quirks=Quirks(engine_fusion_drops_deepstack=True),
)
