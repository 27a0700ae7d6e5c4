"""Megatron's architecture flags. They set nothing: those that are given must agree with config.json."""

import math
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from slimerl.config.architecture import Architecture
from slimerl.types.errors import UsageError


@dataclass(frozen=True)
class ModelFlag:
    source: str  # the field of config.json that decides
    expected: Callable[[Architecture], bool | float | str | None]  # a bool makes it a switch; None is absent
    listed: bool = True
    usual: float | None = None  # a value that a script leaves out
    idle: Callable[[Architecture], object] = lambda model: False  # where Megatron would not read it either


def _llama3_factor(model: Architecture) -> float | None:
    return model.rope_scaling["factor"] if model.rope_scaling.get("rope_type") == "llama3" else None


def _unscaled(model: Architecture) -> bool:
    return bool(model.latent) and not model.rope_scaling


def _score_function(model: Architecture) -> str | None:
    return "sigmoid" if model.sigmoid_routing else "softmax" if model.experts else None


def _layer_pattern(model: Architecture) -> str | None:
    dense = model.layers - model.expert_layers
    return None if not model.experts else f"[0]*{dense}+[1]*{model.expert_layers}" if dense else "1"


MODEL_FLAGS = {
    "num-layers": ModelFlag("num_hidden_layers", lambda m: m.layers),
    "hidden-size": ModelFlag("hidden_size", lambda m: m.hidden),
    "ffn-hidden-size": ModelFlag(
        "intermediate_size", lambda m: m.ffn, idle=lambda m: m.expert_layers == m.layers
    ),
    "num-attention-heads": ModelFlag("num_attention_heads", lambda m: m.heads),
    "group-query-attention": ModelFlag("num_key_value_heads", lambda m: True),  # a group may be one head
    "num-query-groups": ModelFlag("num_key_value_heads", lambda m: m.kv_heads),
    "kv-channels": ModelFlag("head_dim", lambda m: m.head_dim, idle=lambda m: m.latent),
    "vocab-size": ModelFlag("vocab_size", lambda m: m.vocab),
    "untie-embeddings-and-output-weights": ModelFlag("tie_word_embeddings", lambda m: not m.tied),
    "swiglu": ModelFlag("hidden_act", lambda m: True),
    "disable-bias-linear": ModelFlag("model_type", lambda m: not m.linear_bias),
    "add-qkv-bias": ModelFlag("model_type", lambda m: m.qkv_bias, idle=lambda m: m.latent),
    "qk-layernorm": ModelFlag("model_type", lambda m: m.qk_norm or bool(m.latent)),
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
    "position-embedding-type": ModelFlag("model_type", lambda m: "rope"),
    "use-rotary-position-embeddings": ModelFlag("model_type", lambda m: True, listed=False),
    "no-position-embedding": ModelFlag("model_type", lambda m: True, listed=False),
    "max-position-embeddings": ModelFlag("max_position_embeddings", lambda m: m.max_positions, listed=False),
    "rotary-base": ModelFlag("rope_theta", lambda m: m.rope_theta),
    "rotary-percent": ModelFlag(
        "partial_rotary_factor", lambda m: 1 if m.latent else m.rotary_share, usual=1
    ),
    "rotary-interleaved": ModelFlag("model_type", lambda m: m.rope_interleaved and not m.latent),
    "mscale": ModelFlag("rope_scaling", lambda m: m.rope_scaling.get("mscale"), idle=_unscaled),
    "mscale-all-dim": ModelFlag(
        "rope_scaling", lambda m: m.rope_scaling.get("mscale_all_dim"), idle=_unscaled
    ),
    "use-rope-scaling": ModelFlag("rope_scaling", lambda m: _llama3_factor(m) is not None),
    "rope-scaling-factor": ModelFlag("rope_scaling", _llama3_factor),
    "rotary-scaling-factor": ModelFlag(
        "rope_scaling", lambda m: m.rope_scaling.get("factor", 1), listed=False
    ),
    "num-experts": ModelFlag("num_experts", lambda m: m.experts or None),
    "moe-ffn-hidden-size": ModelFlag("moe_intermediate_size", lambda m: m.expert_ffn or None),
    "moe-router-topk": ModelFlag("num_experts_per_tok", lambda m: m.experts_per_token or None),
    "moe-router-score-function": ModelFlag("model_type", _score_function),
    "moe-router-pre-softmax": ModelFlag(
        "norm_topk_prob", lambda m: not m.normalize_top_k, idle=lambda m: m.sigmoid_routing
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
}


def check_model_args(flags: dict[str, tuple[str, ...]], model: Architecture) -> None:
    differences = []
    for name, words in flags.items():
        if MODEL_FLAGS[name].idle(model):
            continue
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
            which = "all" if model.expert_layers == model.layers else "the last"
            agrees, found = _describes(given, model), f"has experts in {which} {model.expert_layers} layers"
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
        if flag.listed and value and (value is True or value != flag.usual):
            lines.append(f"   --{name}\n" if value is True else f"   --{name} {shlex.quote(_text(value))}\n")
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


def _describes(pattern: str, model: Architecture) -> bool:
    """Whether Megatron's pattern, a period or a sum of repeated lists, has a 1 for each layer of experts."""
    pattern, wanted = (
        re.sub(r"\s", "", pattern),
        "".join(str(int(x.mlp == "experts")) for x in model.layer_specs),
    )
    if pattern.startswith("(") and pattern.endswith(")"):
        pattern = pattern[1:-1]
    layers = ""
    for term in pattern.split("+"):
        match = re.fullmatch(r"\[([01](?:,[01])*),?\](?:\*(\d{1,4}))?", term)
        if not match:
            return pattern == "1" and "0" not in wanted
        layers += match[1].replace(",", "") * int(match[2] or 1)
    return layers == wanted
