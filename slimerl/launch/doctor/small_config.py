"""Shrinks a job's config.json to a model that loads in seconds, and still takes the job's layout.

Depth, widths and the vocabulary shrink. The heads keep their number and their sizes, so that the same kernels
run. Fields are known by the names that families share, so a new family seldom needs anything here.
"""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.config.hub import architecture_of
from slimerl.config.options.training import ParallelOptions
from slimerl.plan.plan import FP8_BLOCK, Plan
from slimerl.types.errors import UsageError

type ConfigJson = dict[str, Any]

HIDDEN = 256
DEEP_EP_HIDDEN = 2048  # the least width for which DeepEP has a decode kernel
UNITS = 128  # of an MLP or an expert, at least
VOCAB = 1024
ALIGNMENT = 16  # of the part of a matrix that one rank holds
MANY_PARAMETERS = 250_000_000  # above this, the model gets fewer experts
UNIT_FIELDS = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "moe_latent_size",
)
EXPERT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts")
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True, kw_only=True)
class SmallModel:
    """A shrunk model, and the trainer's layout with stages of that model's length."""

    config: ConfigJson
    architecture: Architecture
    parallel: ParallelOptions


def shrink(config: ConfigJson, plan: Plan) -> SmallModel:
    """Return the shallowest small model that fills the Plan's stages and has each kind of layer."""
    parallel = plan.trainer.parallel if plan.trainer else ParallelOptions()
    narrow = _narrow(config, plan, parallel)
    for per_stage in range(1, plan.model.layers + 1):
        layers, stages = _stages(parallel, per_stage)
        if layers >= plan.model.layers:
            break
        small = _with_layers(narrow, layers)
        if layers > 1 and set(architecture_of(small).layer_specs) == set(plan.model.layer_specs):
            return _with_fewer_experts(small, plan, stages)
    return _with_fewer_experts(narrow, plan, parallel)


def _language_model(config: ConfigJson) -> ConfigJson:
    return config.get("text_config") or config


def _narrow(config: ConfigJson, plan: Plan, parallel: ParallelOptions) -> ConfigJson:
    """Return the config with small widths, a small vocabulary and no quantisation."""
    model = plan.model
    config = copy.deepcopy(config)
    text = _language_model(config)
    for part in (config, text):
        part.pop("quantization_config", None)
        part.pop("auto_map", None)
        part.update(SPECIAL_TOKENS)

    least = DEEP_EP_HIDDEN if plan.deep_ep_slots else HIDDEN
    hidden = _smaller(model.hidden, least=least, multiple=math.lcm(HIDDEN, model.heads))
    text["hidden_size"] = hidden
    text["initializer_range"] = hidden**-0.5
    text["vocab_size"] = VOCAB + model.vocab % 128  # so TP pads it if it pads the job's
    if not model.latent:
        text["head_dim"] = model.in_windowed_layers.head_dim
    if model.mamba:  # transformers builds the model, and would fetch kernels from the Hub
        text["use_mamba_kernels"] = False
    if text.get("q_lora_rank"):
        text["q_lora_rank"] = _smaller(text["q_lora_rank"], least=HIDDEN, multiple=HIDDEN)

    in_fp8 = (plan.generation and plan.generation.fp8) or (plan.trainer and plan.trainer.fp8)
    ranks = math.lcm(
        parallel.tensor_model_parallel_size, parallel.expert_tensor_parallel_size, _engine_sizes(plan)
    )
    multiple = ranks * (FP8_BLOCK if in_fp8 else ALIGNMENT)
    for name in UNIT_FIELDS:
        if text.get(name):
            text[name] = _smaller(text[name], least=UNITS, multiple=multiple)
    if model.transposed_experts and hidden / text["moe_intermediate_size"] in (1, 2):
        text["moe_intermediate_size"] *= 3  # a square matrix would not show which way round it is stored
    if tower := config.get("vision_config"):
        tower.update(depth=1, num_hidden_layers=1, out_hidden_size=hidden)
        if blocks := model.deepstack_layers:
            tower.update(depth=blocks, deepstack_visual_indexes=list(range(blocks)))
    return config


def _smaller(size: int, least: int, multiple: int) -> int:
    """Return a size of about `least`. Each factor of `multiple` that divides `size` divides it too."""
    unit = math.gcd(size, multiple)
    return min(size, math.ceil(least / unit) * unit)


def _engine_sizes(plan: Plan) -> int:
    """Return the least common multiple of the engines' sizes."""
    engines = plan.generation.engines if plan.generation else ()
    return math.lcm(*(len(engine.slots) for engine in engines if engine.slots))


def _stages(parallel: ParallelOptions, per_stage: int) -> tuple[int, ParallelOptions]:
    """Return the layers of a model with stages of this length, and its layout. Uneven stages stay uneven."""
    ends = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
    uneven = {name: per_stage + 1 for name in ends if getattr(parallel, name)}
    layers = per_stage * parallel.pipeline_model_parallel_size + len(uneven)
    recomputed = {"recompute_num_layers": min(parallel.recompute_num_layers, per_stage)}
    return layers, parallel.model_copy(update=uneven | recomputed)


def _with_layers(config: ConfigJson, layers: int) -> ConfigJson:
    """Return the config of the first layers, of which only one is a dense layer before the experts."""
    config = copy.deepcopy(config)
    text = _language_model(config)
    if kinds := text.get("layers_block_type"):
        text["layers_block_type"] = _each_kind_in_turn(kinds, layers, first=["mamba", "attention"])
    if pattern := text.get("hybrid_override_pattern"):
        text["hybrid_override_pattern"] = "".join(_each_kind_in_turn(pattern, layers, first="M*"))
    if kinds or pattern:
        return config | {"num_hidden_layers": layers}
    skipped = max(text.get("first_k_dense_replace", 0) - 1, 0)
    if skipped:
        text["first_k_dense_replace"] = 1
    for name, value in text.items():
        if "layer" in name and isinstance(value, list) and len(value) == text["num_hidden_layers"]:
            text[name] = (value[skipped:] + value[-1:] * skipped)[:layers]
    text["num_hidden_layers"] = layers
    return config


def _each_kind_in_turn(kinds: Sequence[str], layers: int, first: Sequence[str]) -> list[str]:
    """Return the kinds of so many layers of a hybrid model, which is refused without those in `first`."""
    distinct = dict.fromkeys([*first, *kinds])
    return list(itertools.islice(itertools.cycle(distinct), layers))


def _with_fewer_experts(config: ConfigJson, plan: Plan, parallel: ParallelOptions) -> SmallModel:
    """Halve the experts while the model is large, and while the layout and the router's groups allow it."""
    text = _language_model(config)
    model = architecture_of(config)
    groups = model.sigmoid_routing.groups if model.sigmoid_routing else 1
    multiple = math.lcm(parallel.expert_model_parallel_size, _engine_sizes(plan), 2 * groups)
    while model.parameters > MANY_PARAMETERS:
        half, odd = divmod(model.experts, 2)
        if not half or odd or half % multiple or half < 4 * model.experts_per_token:
            break
        text.update({name: half for name in EXPERT_FIELDS if name in text})
        model = architecture_of(config)
        if model.experts != half:
            raise UsageError(f"slimerl doctor does not know which field counts the experts of {model.family}")
    return SmallModel(config=config, architecture=model, parallel=parallel)
