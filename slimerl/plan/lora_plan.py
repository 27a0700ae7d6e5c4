"""The part of planning that decides which projections get an adapter, and how the engines get it."""

from slimerl.config.architecture import Architecture
from slimerl.config.flags import Flags
from slimerl.config.options import flag
from slimerl.plan.fp8_engines import has_fp8_engines
from slimerl.plan.mode import Mode
from slimerl.plan.plan import LoraPlan
from slimerl.plan.server_flags import has_draft
from slimerl.types.errors import UsageError

ALL = "all-linear"  # PEFT's word
OF_MLPS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}
OF_DELTA_NETS = {"in_proj_qkv", "in_proj_z", "out_proj"}


def plan_lora(mode: Mode) -> LoraPlan | None:
    options, model = mode.config.lora, mode.model
    if not options.lora_rank:
        return None
    widths = _widths(model)
    given = {name for words in options.lora_target_modules for name in words.replace(",", " ").split()}
    if unknown := given - {*widths, ALL}:
        raise UsageError(
            f"--lora-target-modules {min(unknown)}: this model has {' '.join(widths)}"
            + ". Routed experts take no adapter" * bool(model.experts)
        )
    targets = set(widths) if ALL in given else given or widths.keys() - (OF_MLPS if model.experts else set())
    if model.experts and targets & OF_MLPS:
        mode.notes.add("of the MLPs, only dense and shared ones get an adapter, and not the routed experts")
    cause = _why_merged(mode, targets)
    if cause and mode.source == "engines":
        mode.notes.add(f"engines get merged weights and not the adapter, because of {cause}")
    return LoraPlan(
        rank=options.lora_rank,
        alpha=options.lora_alpha or options.lora_rank,
        targets=tuple(sorted(targets)),
        parameters=options.lora_rank * sum(widths[name] for name in targets),
        merges=bool(cause),
    )


def lora_flags(mode: Mode, lora: LoraPlan, offload: bool) -> Flags:
    """For engines that take the adapter. They keep the weights that they load."""
    # SGLang's command line has no name for a delta net's projections.
    targets = ("all",) if OF_DELTA_NETS.intersection(lora.targets) else lora.targets
    flags: Flags = {"enable-lora": (), "max-lora-rank": (str(lora.rank),), "lora-target-modules": targets}
    flags["max-loras-per-batch"] = ("1",)
    if mode.device == "cpu":
        flags["lora-backend"] = ("torch_native",)
    return flags | ({"enable-weights-cpu-backup": ()} if offload and not lora.base_stays else {})


def engine_targets(lora: LoraPlan) -> list[str]:
    return sorted({"in_proj_qkvz" if name.startswith("in_proj") else name for name in lora.targets})


def _why_merged(mode: Mode, targets: set[str]) -> str | None:
    config, model = mode.config, mode.model
    causes = {
        "external engines, whose weights may be any": mode.external,
        "the quantised checkpoint": model.quantised,
        "engines in FP8": has_fp8_engines(mode),
        "the draft model": any(has_draft(group.flags) for group in mode.layout.groups),
        "latent attention": model.latent,
        "these targets in a model with experts": model.experts and targets & (OF_MLPS | OF_DELTA_NETS),
        "--update-weight-transport disk": config.weights.update_weight_transport == "disk",
    }
    causes |= {flag(name): name in config.changed() for name in ("ref_load", "check_weight_update_equal")}
    return next((cause for cause, holds in causes.items() if holds), None)


def _widths(model: Architecture) -> dict[str, int]:
    """For each kind of projection that the model has, inputs plus outputs, summed over the layers."""
    hidden, queries, output = model.hidden, model.heads * model.head_dim, model.heads * model.value_dim
    attention = {"q_proj": hidden + queries * (1 + model.output_gate)}
    if latent := model.latent:
        if rank := latent.query_rank:
            attention = {"q_a_proj": hidden + rank, "q_b_proj": rank + queries}
        attention["kv_a_proj_with_mqa"] = hidden + latent.kv_rank + model.rotary_dim
        attention["kv_b_proj"] = latent.kv_rank + queries - model.heads * model.rotary_dim + output
    else:
        attention |= dict.fromkeys(("k_proj", "v_proj"), hidden + model.kv_heads * model.head_dim)
    widths = {
        name: model.attention_layers * x for name, x in (attention | {"o_proj": output + hidden}).items()
    }
    if net := model.delta_net:
        linear = {"in_proj_qkv": sum(net.sizes[:3]), "in_proj_z": net.sizes[3], "out_proj": net.sizes[2]}
        widths |= {name: (model.layers - model.attention_layers) * (hidden + x) for name, x in linear.items()}
    units = [model.shared_ffn if spec.mlp == "experts" else model.ffn for spec in model.layer_specs]
    mlp = sum(hidden + each for each in units if each)
    widths |= (
        {"gate_up_proj": mlp + sum(units)} if model.joined_gate_and_up else {"gate_proj": mlp, "up_proj": mlp}
    )
    return {name: width for name, width in (widths | {"down_proj": mlp}).items() if width}
