"""The part of planning that decides which projections get an adapter, and how the engines get it."""

from slimerl.config.architecture import Architecture
from slimerl.config.flags import Flags
from slimerl.plan.engine_split import engine_split
from slimerl.plan.fp8_engines import has_fp8_engines
from slimerl.plan.mode import Mode
from slimerl.plan.plan import LoraPlan
from slimerl.plan.server_flags import has_draft
from slimerl.types.errors import UsageError

ALL = "all-linear"  # PEFT's word for every projection
LATENT_PROJECTIONS = ("fc1_latent_proj", "fc2_latent_proj")  # before and after the routed experts
MLP_PROJECTIONS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj", *LATENT_PROJECTIONS}
DELTA_NET_PROJECTIONS = {"in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj"}


def plan_lora(mode: Mode) -> LoraPlan | None:
    """Return the plan of the adapter, or None if the run trains the whole model."""
    options = mode.config.lora
    if not options.lora_rank:
        return None
    widths = _widths(mode.model)
    targets = _targets(mode, list(widths))
    if mode.model.experts and targets & MLP_PROJECTIONS:
        mode.notes.add("of the MLPs, only dense and shared ones get an adapter, and not the routed experts")
    cause = _why_merged(mode, targets)
    if cause and mode.source == "engines":
        mode.notes.add(f"engines get merged weights and not the adapter, because of {cause}")
    return LoraPlan(
        rank=options.lora_rank,
        alpha=options.lora_alpha or options.lora_rank,
        targets=tuple(sorted(targets)),
        parameters=options.lora_rank * sum(widths[name] for name in targets),
        merges=cause is not None,
    )


def lora_flags(mode: Mode, lora: LoraPlan) -> Flags:
    """Return the flags of an engine that takes the adapter. It keeps the base weights that it loads."""
    # SGLang's command line has no name for a delta net's projections.
    targets = ("all",) if DELTA_NET_PROJECTIONS.intersection(lora.targets) else lora.targets
    flags: Flags = {
        "enable-lora": (),
        "max-lora-rank": (str(lora.rank),),
        "lora-target-modules": targets,
        "max-loras-per-batch": ("1",),
    }
    if mode.device == "cpu":
        flags["lora-backend"] = ("torch_native",)
    if mode.offloads_engines and not lora.base_stays:
        flags["enable-weights-cpu-backup"] = ()
    return flags


def engine_targets(lora: LoraPlan) -> list[str]:
    """Return the adapter's targets under SGLang's names, which join a delta net's input projections."""
    return sorted({"in_proj_qkvz" if name.startswith("in_proj") else name for name in lora.targets})


def _targets(mode: Mode, projections: list[str]) -> set[str]:
    """Return which of the model's `projections` get an adapter."""
    given = set(" ".join(mode.config.lora.lora_target_modules).replace(",", " ").split())
    if unknown := given - {*projections, ALL}:
        message = f"--lora-target-modules {min(unknown)}: this model has {' '.join(projections)}"
        if mode.model.experts:
            message += ". Routed experts take no adapter"
        raise UsageError(message)
    if ALL in given:
        return set(projections)
    if given:
        return given
    if mode.model.experts:
        return set(projections) - MLP_PROJECTIONS
    return set(projections)


def _why_merged(mode: Mode, targets: set[str]) -> str | None:
    """Return why the engines must get merged weights, or None if they can take just the adapter."""
    config = mode.config
    model = mode.model
    if mode.external:
        return "external engines, whose weights may be any"
    if model.quantised:
        return "the quantised checkpoint"
    if has_fp8_engines(mode):
        return "engines in FP8"
    if any(has_draft(engine.group.flags) for engine in mode.layout.engines):
        return "the draft model"
    # A DP rank loads an adapter only for its own requests, but computes its part of every rank's MLPs.
    if any(engine_split(engine.group.flags, len(engine.slots)).data > 1 for engine in mode.layout.engines):
        return "DP attention"
    if not model.quirks.engine_takes_adapter:
        return f"SGLang's layers for {model.family}"
    if model.latent:
        return "latent attention"
    if model.experts and targets & (MLP_PROJECTIONS | DELTA_NET_PROJECTIONS):
        return "these targets in a model with experts"
    if config.weights.update_weight_transport == "disk":
        return "--update-weight-transport disk"
    if config.model.ref_load:
        return "--ref-load"
    if config.weights.check_weight_update_equal:
        return "--check-weight-update-equal"
    return None


def _widths(model: Architecture) -> dict[str, int]:
    """Return the width of each kind of projection that the model has.

    A width is the input size plus the output size, summed over all layers. An adapter of rank r has
    r * width parameters.
    """
    widths: dict[str, int] = {}
    for kind, count in model.attention_kinds:
        for name, width in _attention_widths(kind).items():
            widths[name] = widths.get(name, 0) + count * width
    if model.delta_net:
        layers = model.recurrent_layers
        queries, keys, values, gates, *_ = model.delta_net.sizes
        if model.delta_net.grouped:
            widths["in_proj_qkvz"] = layers * (model.hidden + queries + keys + values + gates)
        else:
            widths["in_proj_qkv"] = layers * (model.hidden + queries + keys + values)
            widths["in_proj_z"] = layers * (model.hidden + gates)
        widths["out_proj"] = layers * (model.hidden + values)
    if model.mamba:  # PEFT refuses an adapter on its out_proj
        widths["in_proj"] = model.recurrent_layers * (model.hidden + sum(model.mamba.sizes))
    widths |= _mlp_widths(model)
    if model.expert_latent:
        widths |= dict.fromkeys(
            LATENT_PROJECTIONS, model.expert_layers * (model.hidden + model.expert_latent)
        )
    return {name: width for name, width in widths.items() if width}


def _attention_widths(model: Architecture) -> dict[str, int]:
    """Return the widths of one layer's attention."""
    hidden = model.hidden
    latent = model.latent
    queries = model.heads * model.head_dim
    output = model.heads * model.value_dim
    if model.joined_qkv:
        return {"qkv_proj": hidden + queries + 2 * model.kv_heads * model.head_dim, "o_proj": output + hidden}
    widths = {}
    if latent and latent.query_rank:
        widths["q_a_proj"] = hidden + latent.query_rank
        widths["q_b_proj"] = latent.query_rank + queries
    elif model.output_gate:
        widths["q_proj"] = hidden + 2 * queries
    else:
        widths["q_proj"] = hidden + queries
    if latent:
        widths["kv_a_proj_with_mqa"] = hidden + latent.kv_rank + model.rotary_dim
        widths["kv_b_proj"] = latent.kv_rank + queries - model.heads * model.rotary_dim + output
    else:
        widths["k_proj"] = hidden + model.kv_heads * model.head_dim
        widths["v_proj"] = 0 if model.keys_are_values else hidden + model.kv_heads * model.head_dim
    widths["o_proj"] = output + hidden
    return widths


def _mlp_widths(model: Architecture) -> dict[str, int]:
    """Return the widths of the dense MLPs and the shared experts, over all layers."""
    units = [model.ffn] * model.dense_layers + [model.shared_ffn] * model.expert_layers
    width = sum(model.hidden + count for count in units if count)
    if model.ungated_mlps:
        return {"up_proj": width, "down_proj": width}
    if model.joined_gate_and_up:
        return {"gate_up_proj": width + sum(units), "down_proj": width}
    return {"gate_proj": width, "up_proj": width, "down_proj": width}
