"""Checks Megatron's architecture flags against config.json, and prints them. They set nothing."""

import math
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from slimerl.config.architecture import Architecture
from slimerl.config.model_parts import HYBRID_LAYERS
from slimerl.types.errors import UsageError


@dataclass(frozen=True)
class ModelFlag:
    """One of Megatron's architecture flags."""

    # The field of config.json that decides its value.
    source: str
    # The flag's value for a model. A bool means a switch, and None means that the flag does not apply.
    expected: Callable[[Architecture], bool | float | str | None]
    # Whether the printed MODEL_ARGS script includes the flag.
    listed: bool = True
    # The script leaves the flag out when it has this value.
    usual: float | None = None
    # Whether Megatron ignores the flag for a model, so that any value is accepted.
    ignored: Callable[[Architecture], object] = lambda model: False
    # A second value that slime's scripts give for such a model, and that is accepted too.
    also: Callable[[Architecture], bool | float | str | None] = lambda model: None


def _llama3_factor(model: Architecture) -> float | None:
    return model.rope_scaling["factor"] if model.rope_scaling.get("rope_type") == "llama3" else None


def _has_yarn(model: Architecture) -> bool:
    return model.rope_scaling.get("rope_type") == "yarn"


def _window_period(model: Architecture) -> int | None:
    """Return N if every Nth layer attends to all keys, and the others have a window."""
    full = [number for number, spec in enumerate(model.layer_specs, 1) if not spec.window]
    if model.sliding_window and full and full == list(range(full[0], model.layers + 1, full[0])):
        return full[0]
    return None


def _unscaled(model: Architecture) -> bool:
    return bool(model.latent) and not model.rope_scaling


def _score_function(model: Architecture) -> str | None:
    if model.sigmoid_routing:
        return "sigmoid"
    return "softmax" if model.experts else None


def _layer_pattern(model: Architecture) -> str | None:
    if not model.experts or model.mamba:
        return None
    return f"[0]*{model.dense_layers}+[1]*{model.expert_layers}" if model.dense_layers else "1"


def _hybrid_pattern(model: Architecture) -> str | None:
    if not model.mamba:
        return None
    letters = {spec: letter for letter, spec in HYBRID_LAYERS.items()}
    return "".join(letters[spec] for spec in model.layer_specs)


MODEL_FLAGS = {
    "num-layers": ModelFlag("num_hidden_layers", lambda m: m.layers),
    "hidden-size": ModelFlag("hidden_size", lambda m: m.hidden),
    "ffn-hidden-size": ModelFlag("intermediate_size", lambda m: m.ffn, ignored=lambda m: not m.dense_layers),
    "num-attention-heads": ModelFlag("num_attention_heads", lambda m: m.heads),
    "group-query-attention": ModelFlag("num_key_value_heads", lambda m: True),  # a group may be one head
    "num-query-groups": ModelFlag("num_key_value_heads", lambda m: m.in_windowed_layers.kv_heads),
    "kv-channels": ModelFlag("head_dim", lambda m: m.in_windowed_layers.head_dim, ignored=lambda m: m.latent),
    "vocab-size": ModelFlag("vocab_size", lambda m: m.vocab),
    "untie-embeddings-and-output-weights": ModelFlag("tie_word_embeddings", lambda m: not m.tied),
    "swiglu": ModelFlag("hidden_act", lambda m: not (m.gelu or m.ungated_mlps)),
    "squared-relu": ModelFlag("mlp_hidden_act", lambda m: m.ungated_mlps),
    "is-hybrid-model": ModelFlag("model_type", lambda m: bool(m.mamba), listed=False),
    "hybrid-override-pattern": ModelFlag("hybrid_override_pattern", _hybrid_pattern),
    "mamba-num-heads": ModelFlag("mamba_num_heads", lambda m: m.mamba.value_heads if m.mamba else None),
    "mamba-head-dim": ModelFlag("mamba_head_dim", lambda m: m.mamba.value_dim if m.mamba else None),
    "mamba-num-groups": ModelFlag("n_groups", lambda m: m.mamba.key_heads if m.mamba else None),
    "mamba-state-dim": ModelFlag("ssm_state_size", lambda m: m.mamba.key_dim if m.mamba else None),
    "disable-bias-linear": ModelFlag("model_type", lambda m: not m.linear_bias),
    "add-qkv-bias": ModelFlag("model_type", lambda m: m.qkv_bias, ignored=lambda m: m.latent),
    "qk-layernorm": ModelFlag("model_type", lambda m: m.qk_norm or m.joint_qk_norm or bool(m.latent)),
    "attention-output-gate": ModelFlag("attn_output_gate", lambda m: m.output_gate),
    "use-gated-attention": ModelFlag("attn_output_gate", lambda m: m.output_gate, listed=False),
    "multi-latent-attention": ModelFlag("model_type", lambda m: bool(m.latent)),
    "q-lora-rank": ModelFlag("q_lora_rank", lambda m: m.latent.query_rank if m.latent else None),
    "kv-lora-rank": ModelFlag("kv_lora_rank", lambda m: m.latent.kv_rank if m.latent else None),
    "qk-head-dim": ModelFlag("qk_nope_head_dim", lambda m: m.head_dim - m.rotary_dim if m.latent else None),
    "qk-pos-emb-head-dim": ModelFlag("qk_rope_head_dim", lambda m: m.rotary_dim if m.latent else None),
    "v-head-dim": ModelFlag("v_head_dim", lambda m: m.value_dim if m.latent else None),
    "normalization": ModelFlag("model_type", lambda m: "RMSNorm"),
    "apply-layernorm-1p": ModelFlag("model_type", lambda m: m.zero_centred_norms),
    "post-self-attn-layernorm": ModelFlag("model_type", lambda m: m.post_norms),
    "post-mlp-layernorm": ModelFlag("model_type", lambda m: m.post_norms),
    "norm-epsilon": ModelFlag("rms_norm_eps", lambda m: m.norm_eps),
    "position-embedding-type": ModelFlag("model_type", lambda m: "rope" if m.rotary_dim else "none"),
    "use-rotary-position-embeddings": ModelFlag("model_type", lambda m: bool(m.rotary_dim), listed=False),
    "no-position-embedding": ModelFlag("model_type", lambda m: True, listed=False),
    "max-position-embeddings": ModelFlag(
        "max_position_embeddings", lambda m: m.max_positions, listed=False, ignored=lambda m: not _has_yarn(m)
    ),
    "rotary-base": ModelFlag(
        "rope_theta", lambda m: m.in_windowed_layers.rope_theta, ignored=lambda m: not m.rotary_dim
    ),
    "rotary-percent": ModelFlag(
        "partial_rotary_factor",
        lambda m: 1 if m.latent else m.rotary_share,
        usual=1,
        ignored=lambda m: not m.rotary_dim,
    ),
    "rotary-interleaved": ModelFlag("model_type", lambda m: m.rope_interleaved and not m.latent),
    "mscale": ModelFlag("rope_scaling", lambda m: m.rope_scaling.get("mscale"), ignored=_unscaled),
    "mscale-all-dim": ModelFlag(
        "rope_scaling", lambda m: m.rope_scaling.get("mscale_all_dim"), ignored=_unscaled
    ),
    "use-rope-scaling": ModelFlag(
        "rope_scaling", lambda m: _llama3_factor(m) is not None, also=lambda m: m.sinks and _has_yarn(m)
    ),
    "rope-scaling-factor": ModelFlag(
        "rope_scaling", _llama3_factor, also=lambda m: m.rope_scaling.get("factor") if m.sinks else None
    ),
    "rope-type": ModelFlag(
        "rope_scaling", lambda m: "yarn" if _has_yarn(m) else "rope", listed=False, ignored=_unscaled
    ),
    "softmax-type": ModelFlag("model_type", lambda m: "learnable" if m.sinks else "vanilla", listed=False),
    # Megatron counts the keys before and after the query, and slime's scripts count the query too.
    "window-size": ModelFlag(
        "sliding_window",
        lambda m: m.sliding_window and f"{m.sliding_window - 1},0",
        listed=False,
        also=lambda m: m.sliding_window and f"{m.sliding_window},0",
    ),
    "window-attn-skip-freq": ModelFlag("layer_types", _window_period, listed=False),
    "quick-geglu": ModelFlag("model_type", lambda m: bool(m.swiglu_limit), listed=False),
    "glu-linear-offset": ModelFlag("model_type", lambda m: 1 if m.swiglu_limit else 0, listed=False),
    "activation-func-clamp-value": ModelFlag("swiglu_limit", lambda m: m.swiglu_limit, listed=False),
    "rotary-scaling-factor": ModelFlag(
        "rope_scaling", lambda m: m.rope_scaling.get("factor", 1), listed=False
    ),
    "num-experts": ModelFlag("num_experts", lambda m: m.experts or None),
    "moe-ffn-hidden-size": ModelFlag("moe_intermediate_size", lambda m: m.expert_ffn or None),
    "moe-latent-size": ModelFlag("moe_latent_size", lambda m: m.expert_latent or None),
    "moe-router-topk": ModelFlag("num_experts_per_tok", lambda m: m.experts_per_token or None),
    "moe-router-score-function": ModelFlag("model_type", _score_function),
    "moe-router-pre-softmax": ModelFlag(
        "norm_topk_prob", lambda m: not m.normalize_top_k, ignored=lambda m: m.sigmoid_routing
    ),
    "moe-router-enable-expert-bias": ModelFlag("model_type", lambda m: bool(m.sigmoid_routing)),
    "moe-router-num-groups": ModelFlag(
        "n_group", lambda m: m.sigmoid_routing.groups if m.sigmoid_routing else None, usual=1
    ),
    "moe-router-group-topk": ModelFlag(
        "topk_group", lambda m: m.sigmoid_routing.chosen_groups if m.sigmoid_routing else None, usual=1
    ),
    "moe-router-topk-scaling-factor": ModelFlag(
        "routed_scaling_factor", lambda m: m.sigmoid_routing.scale if m.sigmoid_routing else 1, usual=1
    ),
    "moe-shared-expert-intermediate-size": ModelFlag("n_shared_experts", lambda m: m.shared_ffn or None),
    "moe-shared-expert-gate": ModelFlag("model_type", lambda m: m.shared_gate),
    "moe-layer-freq": ModelFlag("first_k_dense_replace", _layer_pattern),
    "mtp-num-layers": ModelFlag(
        "num_nextn_predict_layers", lambda m: m.mtp.count if m.mtp else 0, listed=False
    ),
}


def check_model_args(flags: dict[str, tuple[str, ...]], model: Architecture) -> None:
    """Refuse the given architecture flags unless they all agree with the model."""
    lines = ""
    for name, words in flags.items():
        if MODEL_FLAGS[name].ignored(model):
            continue
        if difference := _difference(name, words, model):
            flag = " ".join([f"--{name}", *words])
            lines += f"\n  {flag}, but config.json {difference} ({MODEL_FLAGS[name].source})"
    if lines:
        raise UsageError(f"these optional flags describe another model than --hf-checkpoint:{lines}")


def _difference(name: str, words: tuple[str, ...], model: Architecture) -> str | None:
    """Say what config.json has in place of the flag's value, or return None if the two agree."""
    expected = MODEL_FLAGS[name].expected(model)
    also = MODEL_FLAGS[name].also(model)
    given = " ".join(words)
    if isinstance(expected, bool):
        if words:
            raise UsageError(f"--{name} takes no value, but got {given}")
        return None if expected or also else "does not have that"
    if not words:
        raise UsageError(f"--{name} takes a value")
    if also is not None and _equal(given, also):
        return None
    if expected is None:
        return "has none"
    if name == "moe-layer-freq":
        which = "all" if model.expert_layers == model.layers else "the last"
        return None if _describes(given, model) else f"has experts in {which} {model.expert_layers} layers"
    return None if _equal(given, expected) else f"has {_text(expected)}"


def model_args_script(model: Architecture) -> str:
    """Return a shell script that sets the array MODEL_ARGS to the model's flags."""
    lines = ""
    for name, flag in MODEL_FLAGS.items():
        value = flag.expected(model)
        if not (flag.listed and value):
            continue
        if value is True:
            lines += f"   --{name}\n"
        elif value != flag.usual:
            lines += f"   --{name} {shlex.quote(_text(value))}\n"
    return f"MODEL_ARGS=(\n{lines})\n"


def _text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.12g}"


def _equal(given: str, expected: float | str) -> bool:
    if isinstance(expected, str):
        return given == expected
    try:
        return math.isclose(float(given), expected, rel_tol=1e-9)
    except ValueError:
        return False


def _describes(pattern: str, model: Architecture) -> bool:
    """Tell whether a --moe-layer-freq pattern marks exactly the model's expert layers.

    The pattern is a period such as 1, or a sum of repeated lists such as [0]*1+[1]*26.
    """
    pattern = re.sub(r"\s", "", pattern)
    wanted = "".join("1" if spec.mlp == "experts" else "0" for spec in model.layer_specs)
    if pattern.startswith("(") and pattern.endswith(")"):
        pattern = pattern[1:-1]
    layers = ""
    for term in pattern.split("+"):
        match = re.fullmatch(r"\[([01](?:,[01])*),?\](?:\*(\d{1,4}))?", term)
        if not match:
            return pattern == "1" and "0" not in wanted
        layers += match[1].replace(",", "") * int(match[2] or 1)
    return layers == wanted
