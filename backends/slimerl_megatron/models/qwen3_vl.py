"""Qwen3-VL: Qwen3 with Qwen3.5's vision tower, whose inner features also enter the first layers."""

from dataclasses import replace
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import Vision
from slimerl.types.errors import UsageError
from slimerl_megatron.models import llama, qwen3, qwen3_5
from slimerl_megatron.models.family import ConfigJson, Family

DEFAULTS = {
    "rope_theta": 500000,
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
}
TOWER_DEFAULTS: ConfigJson = {"depth": 27, "deepstack_visual_indexes": [8, 16, 24]}


def describe(config: ConfigJson) -> Architecture:
    return describe_layers({"head_dim": 128} | config)


def describe_layers(config: ConfigJson, **layer: Any) -> Architecture:
    """Describe what the dense models and those with experts share. `layer` holds fields of a LayerSpec."""
    config = DEFAULTS | config
    model = llama.describe(config, rope_fields=("mrope_section", "mrope_interleaved"), **layer)
    return replace(model, qk_norm=True, vision=_vision(config, model.head_dim), untrained=(qwen3_5.TOWER,))


def _vision(config: ConfigJson, head_dim: int) -> Vision:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for name in ("mrope_section", "mrope_interleaved"):
        if rope.get(name) is None:
            raise UsageError(f"config.json lacks {name!r}, for which transformers and SGLang differ")
    sections = rope["mrope_section"]
    has_three = isinstance(sections, list) and [type(size) for size in sections] == [int] * 3
    if not has_three or sum(sections) != head_dim // 2:  # SGLang would rescale it, and transformers would not
        raise UsageError(
            f"config.json: mrope_section={sections!r} must add up to {head_dim // 2}, in 3 parts"
        )

    tower = TOWER_DEFAULTS | (config.get("vision_config") or {})
    blocks = tower["deepstack_visual_indexes"]
    if not isinstance(blocks, list) or blocks != [i for i in range(tower["depth"]) if i in blocks]:
        raise UsageError(
            f"config.json: deepstack_visual_indexes={blocks!r} must be ascending indices of the tower's "
            f"{tower['depth']} blocks"
        )
    return qwen3_5.read_vision(config, deepstack_layers=len(blocks))


WEIGHTS = qwen3_5.in_language_model(*llama.TRUNK, *llama.MLP, *qwen3.QK_NORMS)

FAMILY = Family(model_class="Qwen3VLForConditionalGeneration", describe=describe, weights=WEIGHTS)
