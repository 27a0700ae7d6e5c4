"""Megatron's architecture flags. They set nothing: those that are given must agree with config.json."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from slimerl.config.architecture import Architecture
from slimerl.types.errors import UsageError


@dataclass(frozen=True)
class ModelFlag:
    source: str  # the field of config.json that decides
    expected: Callable[[Architecture], bool | float | str | None]  # a bool makes it a switch; None is absent
    listed: bool = True


def _llama3_factor(model: Architecture) -> float | None:
    return model.rope_scaling["factor"] if model.rope_scaling.get("rope_type") == "llama3" else None


MODEL_FLAGS = {
    "num-layers": ModelFlag("num_hidden_layers", lambda m: m.layers),
    "hidden-size": ModelFlag("hidden_size", lambda m: m.hidden),
    "ffn-hidden-size": ModelFlag("intermediate_size", lambda m: m.ffn),
    "num-attention-heads": ModelFlag("num_attention_heads", lambda m: m.heads),
    "group-query-attention": ModelFlag("num_key_value_heads", lambda m: True),  # a group may be one head
    "num-query-groups": ModelFlag("num_key_value_heads", lambda m: m.kv_heads),
    "kv-channels": ModelFlag("head_dim", lambda m: m.head_dim),
    "vocab-size": ModelFlag("vocab_size", lambda m: m.vocab),
    "untie-embeddings-and-output-weights": ModelFlag("tie_word_embeddings", lambda m: not m.tied),
    "swiglu": ModelFlag("hidden_act", lambda m: True),
    "disable-bias-linear": ModelFlag("model_type", lambda m: True),
    "add-qkv-bias": ModelFlag("model_type", lambda m: m.qkv_bias),
    "qk-layernorm": ModelFlag("model_type", lambda m: m.qk_norm),
    "normalization": ModelFlag("model_type", lambda m: "RMSNorm"),
    "norm-epsilon": ModelFlag("rms_norm_eps", lambda m: m.norm_eps),
    "position-embedding-type": ModelFlag("model_type", lambda m: "rope"),
    "use-rotary-position-embeddings": ModelFlag("model_type", lambda m: True, listed=False),
    "no-position-embedding": ModelFlag("model_type", lambda m: True, listed=False),
    "max-position-embeddings": ModelFlag("max_position_embeddings", lambda m: m.max_positions, listed=False),
    "rotary-base": ModelFlag("rope_theta", lambda m: m.rope_theta),
    "rotary-percent": ModelFlag("partial_rotary_factor", lambda m: 1.0, listed=False),
    "use-rope-scaling": ModelFlag("rope_scaling", lambda m: _llama3_factor(m) is not None),
    "rope-scaling-factor": ModelFlag("rope_scaling", _llama3_factor),
    "rotary-scaling-factor": ModelFlag(
        "rope_scaling", lambda m: m.rope_scaling.get("factor", 1), listed=False
    ),
    "num-experts": ModelFlag("num_experts", lambda m: m.experts or None),
    "moe-ffn-hidden-size": ModelFlag("moe_intermediate_size", lambda m: m.expert_ffn or None),
    "moe-router-topk": ModelFlag("num_experts_per_tok", lambda m: m.experts_per_token or None),
    "moe-router-score-function": ModelFlag("model_type", lambda m: "softmax" if m.experts else None),
    "moe-router-pre-softmax": ModelFlag("norm_topk_prob", lambda m: not m.normalize_top_k),
    "moe-layer-freq": ModelFlag("decoder_sparse_step", lambda m: 1 if m.experts else None),
}


def check_model_args(flags: dict[str, tuple[str, ...]], model: Architecture) -> None:
    differences = []
    for name, words in flags.items():
        expected, given = MODEL_FLAGS[name].expected(model), " ".join(words)
        if isinstance(expected, bool):
            if words:
                raise UsageError(f"--{name} takes no value, but got {given}")
            agrees, found = expected, "does not have that"
        elif not words:
            raise UsageError(f"--{name} takes a value")
        elif expected is None:
            agrees, found = False, "has none"
        elif name == "moe-layer-freq":
            agrees, found = _all_sparse(given, model.layers), f"has experts in all {model.layers} layers"
        else:
            agrees, found = _equal(given, expected), f"has {_text(expected)}"
        if not agrees:
            flag = " ".join([f"--{name}", *words])
            differences.append(f"{flag}, but config.json {found} ({MODEL_FLAGS[name].source})")
    if differences:
        lines = "".join(f"\n  {each}" for each in differences)
        raise UsageError(f"these optional flags describe another model than --hf-checkpoint:{lines}")


def model_args_script(model: Architecture) -> str:
    """A script to source, which sets the array MODEL_ARGS."""
    lines = []
    for name, flag in MODEL_FLAGS.items():
        value = flag.expected(model)
        if flag.listed and value:
            lines.append(f"   --{name}\n" if value is True else f"   --{name} {_text(value)}\n")
    return f"MODEL_ARGS=(\n{''.join(lines)})\n"


def _text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.12g}"


def _equal(given: str, expected: float | str) -> bool:
    if isinstance(expected, str):
        return given == expected
    try:
        return math.isclose(float(given), expected, rel_tol=1e-9)
    except ValueError:
        return False


def _all_sparse(pattern: str, layers: int) -> bool:
    """Whether Megatron's pattern, a period or a sum of repeated lists, has a 1 for each layer."""
    pattern = re.sub(r"\s", "", pattern)
    if pattern.startswith("(") and pattern.endswith(")"):
        pattern = pattern[1:-1]
    count = 0
    for term in pattern.split("+"):
        match = re.fullmatch(r"\[([01](?:,[01])*),?\](?:\*(\d{1,6}))?", term)
        if not match:
            return pattern == "1"
        times = int(match[2] or 1)
        if times and "0" in match[1]:
            return False
        count += match[1].count("1") * times
    return count == layers
