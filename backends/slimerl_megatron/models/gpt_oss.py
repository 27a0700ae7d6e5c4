"""gpt-oss: attention with sinks, a window in every other layer, clamped experts, and biases throughout."""

from dataclasses import replace

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import LayerSpec
from slimerl.config.quirks import Quirks
from slimerl_megatron.models import llama, qwen2
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, in_layer, require

DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 150000}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: ConfigJson) -> Architecture:
    config = DEFAULTS | config
    layers = range(config["num_hidden_layers"])
    require(config, layer_types=["full_attention" if i % 2 else "sliding_attention" for i in layers])
    require(config, attention_bias=True, swiglu_limit=7.0)
    if not (config.get("rope_scaling") or config.get("rope_parameters")):
        config["rope_scaling"] = YARN
    window = config.get("sliding_window", 128)
    return replace(
        llama.describe(config | {"attention_bias": None, "layer_types": None}),
        layer_specs=tuple(LayerSpec(mlp="experts", window=None if i % 2 else window) for i in layers),
        qkv_bias=True,
        linear_bias=True,
        sinks=True,
        experts=config["num_local_experts"],
        experts_per_token=config["num_experts_per_tok"],
        expert_ffn=config["intermediate_size"],
        swiglu_limit=7.0,
    )


# An expert's gate and up rows alternate, here as in the checkpoint.
FC1 = "mlp.experts.gate_up_proj"
FC2 = "mlp.experts.down_proj"
ROWS = (
    in_layer("self_attention.linear_proj.bias", Sharding.WHOLE, "self_attn.o_proj.bias"),
    in_layer("self_attention.sinks", Sharding.ROWS, "self_attn.sinks"),
    in_layer("pre_mlp_layernorm.weight", Sharding.WHOLE, "post_attention_layernorm.weight"),
    in_layer("mlp.router.weight", Sharding.WHOLE, "mlp.router.weight"),
    in_layer("mlp.router.bias", Sharding.WHOLE, "mlp.router.bias"),
    in_layer("mlp.experts.linear_fc1.weight", Sharding.ROWS, FC1, stored="transposed"),
    in_layer("mlp.experts.linear_fc1.bias", Sharding.ROWS, f"{FC1}_bias"),
    in_layer("mlp.experts.linear_fc2.weight", Sharding.COLUMNS, FC2, stored="transposed"),
    in_layer("mlp.experts.linear_fc2.bias", Sharding.WHOLE, f"{FC2}_bias"),
)

FAMILY = Family(
    model_class="GptOssForCausalLM",
    describe=describe,
    weights=(*llama.TRUNK, qwen2.BIAS, *ROWS),
    quirks=Quirks(
        engine_refuses_flashinfer=True,
        engine_takes_fp8=False,
        engine_splits_plain_experts=False,
        stacks_experts=True,
        cpu_engine_flags={
            "attention-backend": ("torch_native",),
            "disable-hybrid-swa-memory": (),
            "moe-runner-backend": ("triton",),  # the default would store the experts transposed
        },
    ),
)
