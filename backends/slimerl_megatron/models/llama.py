"""Llama 2 and 3, and SmolLM2. The other families are described as differences from it."""

from collections.abc import Sequence
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import LayerSpec
from slimerl.config.quirks import Quirks
from slimerl_megatron.models.family import (
    ConfigJson,
    Family,
    Sharding,
    Weight,
    in_layer,
    read_rope,
    require,
)
from slimerl_megatron.models.quantisation import read_quantisation


def describe(
    config: ConfigJson, rotary_share: float | None = None, rope_fields: Sequence[str] = (), **layer: Any
) -> Architecture:
    """Describe a Llama. Other families pass their differences, and replace further fields in the result.

    `rotary_share` and `rope_fields` go to `read_rope`. `layer` holds fields of every layer's LayerSpec.
    """
    require(config, hidden_act="silu", attention_bias=False, mlp_bias=False)
    require(config, rope_interleaved=False, use_sliding_window=False)
    require(config, dual_chunk_attention_config=None, is_causal=True)
    require(config, layer_types=["full_attention"] * config["num_hidden_layers"])
    heads = config["num_attention_heads"]
    return Architecture(
        family=config["model_type"],
        layer_specs=(LayerSpec(**layer),) * config["num_hidden_layers"],
        hidden=config["hidden_size"],
        ffn=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        vocab=config["vocab_size"],
        norm_eps=config.get("rms_norm_eps", 1e-6),
        max_positions=config["max_position_embeddings"],
        tied=config.get("tie_word_embeddings", False),
        quantised=read_quantisation(config),
        **read_rope(config, rotary_share, rope_fields),
    )


QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
TRUNK = (
    Weight("embedding.word_embeddings.weight", Sharding.VOCAB, ("model.embed_tokens.weight",)),
    in_layer("self_attention.linear_qkv.layer_norm_weight", Sharding.WHOLE, "input_layernorm.weight"),
    in_layer("self_attention.linear_qkv.weight", Sharding.QKV, *(f"{name}.weight" for name in QKV)),
    in_layer("self_attention.linear_proj.weight", Sharding.COLUMNS, "self_attn.o_proj.weight"),
    Weight("decoder.final_layernorm.weight", Sharding.WHOLE, ("model.norm.weight",)),
    Weight("output_layer.weight", Sharding.VOCAB, ("lm_head.weight",)),
)
MLP = (
    in_layer("mlp.linear_fc1.layer_norm_weight", Sharding.WHOLE, "post_attention_layernorm.weight"),
    in_layer("mlp.linear_fc1.weight", Sharding.ROWS, "mlp.gate_proj.weight", "mlp.up_proj.weight"),
    in_layer("mlp.linear_fc2.weight", Sharding.COLUMNS, "mlp.down_proj.weight"),
)

FAMILY = Family(
    model_class="LlamaForCausalLM",
    describe=describe,
    weights=TRUNK + MLP,
    quirks=Quirks(takes_transformer_engine=True, engine_has_dp_attention=False),
)
