"""Nemotron-H and Nemotron 3: a layer is one of Mamba-2, attention without RoPE, an MLP and experts."""

import math
from dataclasses import replace
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import HYBRID_LAYERS, LayerSpec, Mamba
from slimerl.config.quirks import Quirks
from slimerl.types.errors import UsageError
from slimerl_megatron.models import deepseek_v3
from slimerl_megatron.models.family import (
    ConfigJson,
    Family,
    Sharding,
    Weight,
    in_layer,
    renamed,
    require,
    unstated,
)
from slimerl_megatron.models.quantisation import read_quantisation

DEFAULTS: ConfigJson = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "layer_norm_epsilon": 1e-5,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
LETTERS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}
NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # transformers 5 writes the second


def describe(config: ConfigJson) -> Architecture:
    stated = DEFAULTS | config
    require(stated, mlp_hidden_act="relu2", mamba_hidden_act="silu", attention_head_dim=stated["head_dim"])
    require(stated, attention_bias=False, mlp_bias=False, use_bias=False, mamba_proj_bias=False)
    require(stated, use_conv_bias=True, mamba_conv_bias=True, residual_in_fp32=False)
    require(stated, sliding_window=None, tie_word_embeddings=False, block_configs=None)
    for name in ("time_step_limit", "mamba_dt_limit"):
        if stated.get(name) not in (None, *NO_LIMIT):
            raise UsageError(
                f"config.json: {name}={stated[name]!r} is not supported, since SGLang has no limit"
            )
    mamba = Mamba(
        key_heads=_under_either_name(config, "n_groups", "mamba_n_groups", default=8),
        value_heads=stated["mamba_num_heads"],
        key_dim=stated["ssm_state_size"],
        value_dim=stated["mamba_head_dim"],
        kernel=_under_either_name(config, "conv_kernel", "mamba_d_conv", default=4),
    )
    if mamba.value_heads % mamba.key_heads:
        raise UsageError("config.json: n_groups does not divide mamba_num_heads")
    model = Architecture(
        family=stated["model_type"],
        layer_specs=_layers(stated),
        hidden=stated["hidden_size"],
        ffn=stated["intermediate_size"],
        heads=stated["num_attention_heads"],
        kv_heads=stated["num_key_value_heads"],
        head_dim=stated["head_dim"],
        vocab=stated["vocab_size"],
        norm_eps=stated["layer_norm_epsilon"],
        max_positions=stated["max_position_embeddings"],
        tied=False,
        rope_theta=0,  # neither library reads the fields of RoPE that a config may have
        rotary_share=0,
        ungated_mlps=True,
        mamba=mamba,
        quantised=read_quantisation(stated),
        untrained=("mtp.",),
        # SGLang sizes its cache by the first name, and its layers by the second.
        implied_fields=unstated(
            {"mamba_n_groups": 8} | config, n_groups=mamba.key_heads, mamba_n_groups=mamba.key_heads
        ),
    )
    return _with_experts(model, stated) if model.expert_layers else model


def _under_either_name(config: ConfigJson, name: str, older_name: str, default: int) -> int:
    """Return a size that has two names. The libraries differ in which of them counts."""
    size = config.get(name) or config.get(older_name) or default
    if config.get(older_name, size) != size:
        raise UsageError(f"config.json: {older_name}={config[older_name]} disagrees with {name}={size}")
    return size


def _layers(config: ConfigJson) -> tuple[LayerSpec, ...]:
    """Read the layers from the released pattern, or from the list that transformers saves in its place."""
    kinds = config.get("layers_block_type")
    name = "hybrid_override_pattern" if kinds is None else "layers_block_type"
    known = list(HYBRID_LAYERS if kinds is None else LETTERS)
    layers = config[name]
    if not isinstance(layers, str | list) or any(layer not in known for layer in layers):
        raise UsageError(f"config.json: {name} may hold only {' '.join(known)}")
    pattern = "".join(LETTERS.get(layer, layer) for layer in layers)
    if config.get("hybrid_override_pattern") not in (None, pattern):
        raise UsageError("config.json: hybrid_override_pattern disagrees with layers_block_type")
    if "M" not in pattern or "*" not in pattern:
        raise UsageError(f"config.json: {name} needs a layer of Mamba-2 and a layer of attention")
    return tuple(HYBRID_LAYERS[letter] for letter in pattern)


def _with_experts(model: Architecture, config: ConfigJson) -> Architecture:
    require(config, n_shared_experts=1)  # transformers has one, whatever this says
    return replace(
        model,
        experts=config["n_routed_experts"],
        experts_per_token=config["num_experts_per_tok"],
        expert_ffn=config["moe_intermediate_size"],
        expert_latent=config.get("moe_latent_size", 0),
        sigmoid_routing=deepseek_v3.read_routing(config),
        shared_ffn=config["moe_shared_expert_intermediate_size"],
    )


def _projection_rows(model: Architecture) -> tuple[int, ...]:
    assert model.mamba
    return model.mamba.sizes


def _convolution_rows(model: Architecture) -> tuple[int, ...]:
    """Return the rows of the values, the keys and the queries, which alone are convolved."""
    return _projection_rows(model)[1:4]


def _row(megatron: str, sharding: Sharding, *names: str, **more: Any) -> Weight:
    return in_layer(megatron, sharding, *(f"mixer.{name}" for name in names), **more)


def _norm(megatron: str) -> Weight:
    return in_layer(megatron, Sharding.WHOLE, "norm.weight")


# A tensor of several parts is named once for each, since TP divides each by itself.
MAMBA = (
    _norm("self_attention.in_proj.layer_norm_weight"),
    _row("self_attention.in_proj.weight", Sharding.ROWS, *["in_proj.weight"] * 5, sizes=_projection_rows),
    _row(
        "self_attention.conv_weight",
        Sharding.ROWS,
        *["conv1d.weight"] * 3,
        sizes=_convolution_rows,
        stored="as a convolution",
    ),
    _row("self_attention.conv_bias", Sharding.ROWS, *["conv1d.bias"] * 3, sizes=_convolution_rows),
    _row("self_attention.A_log", Sharding.ROWS, "A_log"),
    _row("self_attention.dt_bias", Sharding.ROWS, "dt_bias"),
    _row("self_attention.D", Sharding.ROWS, "D"),
    _row("self_attention.out_norm_weight", Sharding.ROWS, "norm.weight"),
    _row("self_attention.out_proj.weight", Sharding.COLUMNS, "out_proj.weight"),
)
ATTENTION = (
    _norm("self_attention.linear_qkv.layer_norm_weight"),
    _row("self_attention.linear_qkv.weight", Sharding.QKV, "q_proj.weight", "k_proj.weight", "v_proj.weight"),
    _row("self_attention.linear_proj.weight", Sharding.COLUMNS, "o_proj.weight"),
)
MLP = (
    _norm("mlp.linear_fc1.layer_norm_weight"),
    _row("mlp.linear_fc1.weight", Sharding.ROWS, "up_proj.weight"),
    _row("mlp.linear_fc2.weight", Sharding.COLUMNS, "down_proj.weight"),
)
EXPERTS = (
    _norm("pre_mlp_layernorm.weight"),
    _row("mlp.router.weight", Sharding.WHOLE, "gate.weight"),
    _row("mlp.router.expert_bias", Sharding.WHOLE, "gate.e_score_correction_bias"),
    _row("mlp.fc1_latent_proj.weight", Sharding.WHOLE, "fc1_latent_proj.weight"),
    _row("mlp.fc2_latent_proj.weight", Sharding.WHOLE, "fc2_latent_proj.weight"),
    _row("mlp.experts.linear_fc1.weight", Sharding.ROWS, "experts.{expert}.up_proj.weight"),
    _row("mlp.experts.linear_fc2.weight", Sharding.COLUMNS, "experts.{expert}.down_proj.weight"),
    _row("mlp.shared_experts.linear_fc1.weight", Sharding.ROWS, "shared_experts.up_proj.weight"),
    _row("mlp.shared_experts.linear_fc2.weight", Sharding.COLUMNS, "shared_experts.down_proj.weight"),
)
ENDS = (
    Weight("embedding.word_embeddings.weight", Sharding.VOCAB, ("backbone.embeddings.weight",)),
    Weight("decoder.final_layernorm.weight", Sharding.WHOLE, ("backbone.norm_f.weight",)),
    Weight("output_layer.weight", Sharding.VOCAB, ("lm_head.weight",)),
)

FAMILY = Family(
    model_class="NemotronHForCausalLM",
    describe=describe,
    weights=ENDS + renamed(MAMBA + ATTENTION + MLP + EXPERTS, "model.", "backbone."),
    quirks=Quirks(
        engine_misplaces_routes=True,
        engine_refuses_triton=True,
        engine_takes_fp8=False,
        engine_takes_adapter=False,  # it would size in_proj's adapter without the keys, queries and steps
        engine_flags={
            # By default it caches a state from a chunk of the whole batch, as if from a chunk of one prompt.
            "mamba-radix-cache-strategy": ("no_buffer",),
            "disable-overlap-schedule": (),  # no_buffer needs this
            "moe-runner-backend": ("triton",),  # it would compile FlashInfer's experts as it starts
        },
        cpu_engine_flags={
            "attention-backend": ("torch_native",),
            # A request takes three states, and SGLang would fill the memory with them.
            "max-running-requests": ("32",),
            "max-mamba-cache-size": ("128",),
        },
    ),
)
