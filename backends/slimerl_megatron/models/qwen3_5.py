"""Qwen3.5: gated delta nets between layers of gated attention, with norms that scale by 1 + weight."""

from dataclasses import replace
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import DeltaNet, LayerSpec, MtpLayer, Vision
from slimerl.config.quirks import Quirks
from slimerl.types.errors import UsageError
from slimerl_megatron.models import llama, qwen3
from slimerl_megatron.models.family import ConfigJson, Family, Sharding, Weight, in_layer, renamed, require

DEFAULTS = {"head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
TOWER = "model.visual."


def describe(config: ConfigJson, **layer: Any) -> Architecture:
    config = DEFAULTS | config
    require(config, attn_output_gate=True, mlp_only_layers=[])
    require(config.get("vision_config") or {}, deepstack_visual_indexes=[])
    layers = config["num_hidden_layers"]
    interval = config["full_attention_interval"]
    is_full = [number % interval == 0 for number in range(1, layers + 1)]
    kinds = ["full_attention" if full else "linear_attention" for full in is_full]
    if config.get("layer_types") not in (None, kinds):
        raise UsageError(
            f"config.json: layer_types, which transformers reads, disagrees with "
            f"full_attention_interval={interval}, which SGLang reads"
        )
    net = DeltaNet(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        kernel=config["linear_conv_kernel_dim"],
    )
    if net.value_heads % net.key_heads:
        raise UsageError("config.json: linear_num_key_heads does not divide linear_num_value_heads")
    return replace(
        llama.describe(
            config | {"layer_types": None},
            rotary_share=0.25,
            rope_fields=("mrope_section", "mrope_interleaved"),
        ),
        layer_specs=tuple(LayerSpec("attention" if full else "delta_net", **layer) for full in is_full),
        delta_net=net,
        qk_norm=True,
        output_gate=True,
        zero_centred_norms=True,
        vision=read_vision(config),
        mtp=_mtp_layer(config, LayerSpec("attention", **layer)),
        untrained=(TOWER, "mtp."),
    )


def _mtp_layer(config: ConfigJson, spec: LayerSpec) -> MtpLayer | None:
    """Describe the multi-token prediction layer. Qwen3-Next has one that its config does not mention."""
    count = config.get("mtp_num_hidden_layers", 1)
    if not count or config.get("mtp_use_dedicated_embeddings"):  # SGLang cannot draft with such embeddings
        return None
    return MtpLayer(
        spec=spec,
        count=count,
        prefix="mtp.",
        block="layers.0.",
        embedding_norm="pre_fc_norm_embedding",
        hidden_norm="pre_fc_norm_hidden",
        projection="fc",
        final_norm="norm",
    )


def as_whole_model(text_config: ConfigJson, model_type: str) -> ConfigJson:
    """Return a config that describes the same language model as one that transformers saved alone."""
    config = text_config | {"model_type": model_type, "architectures": None}
    kinds = config.get("layer_types") or []
    if "full_attention" in kinds:  # transformers may leave the interval out
        config["full_attention_interval"] = kinds.index("full_attention") + 1
    return config


def read_vision(config: ConfigJson, deepstack_layers: int = 0) -> Vision:
    """Describe the tower that Qwen3.5 shares with Qwen3-VL."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    tower = config.get("vision_config") or {}
    require(rope, mrope_interleaved=True)
    width = tower.get("hidden_size", 1152)
    units = tower.get("intermediate_size", 4304)
    blocks = tower.get("depth", 27)
    block_parameters = blocks * width * (4 * width + 2 * units)
    merger_parameters = 4 * width * (4 * width + config["hidden_size"])
    return Vision(
        start_token=config.get("vision_start_token_id", 248053),
        image_token=config.get("image_token_id", 248056),
        end_token=config.get("vision_end_token_id", 248054),
        video_token=config.get("video_token_id", 248057),
        rope_sections=tuple(rope.get("mrope_section", (11, 11, 10))),
        parameters=block_parameters + (1 + deepstack_layers) * merger_parameters,
        blocks=blocks,
        width=width,
        units=units,
        deepstack_layers=deepstack_layers,
    )


def _projection_rows(model: Architecture) -> tuple[int, ...]:
    assert model.delta_net
    return model.delta_net.sizes


def _convolution_rows(model: Architecture) -> tuple[int, ...]:
    """Return the rows of the queries, the keys and the values, which alone are convolved."""
    return _projection_rows(model)[:3]


def _row(megatron: str, sharding: Sharding, *names: str, **more: Any) -> Weight:
    return in_layer(f"self_attention.{megatron}", sharding, *(f"linear_attn.{x}" for x in names), **more)


# A tensor that holds queries, keys and values is named once for each, since TP divides each by itself.
PROJECTIONS = ("in_proj_qkv.weight",) * 3 + ("in_proj_z.weight", "in_proj_b.weight", "in_proj_a.weight")
CONVOLUTIONS = ("conv1d.weight",) * 3
DELTA_NET = (
    in_layer("self_attention.in_proj.layer_norm_weight", Sharding.WHOLE, "input_layernorm.weight"),
    _row("in_proj.weight", Sharding.ROWS, *PROJECTIONS, sizes=_projection_rows),
    _row("conv_weight", Sharding.ROWS, *CONVOLUTIONS, sizes=_convolution_rows, stored="as a convolution"),
    _row("A_log", Sharding.ROWS, "A_log"),
    _row("dt_bias", Sharding.ROWS, "dt_bias"),
    _row("out_norm_weight", Sharding.WHOLE, "norm.weight"),
    _row("out_proj.weight", Sharding.COLUMNS, "out_proj.weight"),
)


def in_language_model(*weights: Weight) -> tuple[Weight, ...]:
    """Return the rows under the names that they have in a model with a vision tower."""
    return renamed(weights, "model.", "model.language_model.")


WEIGHTS = in_language_model(*llama.TRUNK, *llama.MLP, *qwen3.QK_NORMS, *DELTA_NET)

FAMILY = Family(
    model_class="Qwen3_5ForConditionalGeneration",
    describe=describe,
    weights=WEIGHTS,
    quirks=Quirks(
        has_draft_layer=True,
        engine_refuses_flashinfer=True,
        engine_takes_fp8=False,
        # A request takes three states, and SGLang would fill the memory with them.
        cpu_engine_flags={"max-running-requests": ("32",), "max-mamba-cache-size": ("128",)},
    ),
)
