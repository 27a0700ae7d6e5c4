"""Knows the SGLang settings that would crash an engine, or give wrong samples, once weights are updated."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.plan.plan import Transport
from slimerl.types.engine import OUR_SPECULATION

QUANTISERS = ("quantization", "torchao_config", "modelopt_quant", "quantize_and_serve")
LOCAL_CONTROL = "enable_dp_attention_local_control_broadcast"
FUSION = "flashinfer_allreduce_fusion_backend"
NO_FUSION = "--enforce-disable-flashinfer-allreduce-fusion"
STATE_CACHE = "mamba_radix_cache_strategy"
NO_BUFFER = "no_buffer, with --disable-overlap-schedule"
REPACKING_RUNNERS = ("flashinfer_trtllm", "flashinfer_trtllm_routed", "experimental_sgl_trtllm", "aiter")


def unsupported_settings(
    settings: Mapping[str, Any], model: Architecture, transport: Transport | None, external: bool
) -> Iterator[tuple[str, str]]:
    """Yield the name of each setting that cannot work, with the reason. Names are as in /server_info."""
    if int(settings.get("dp_size") or 1) > 1 and not settings.get("enable_dp_attention"):
        yield "dp_size", "SGLang cannot update its own replicas; use more engines, or enable DP attention"
    # The limits below apply only to SGLang's own speculation, and not to ours.
    speculates = settings.get("speculative_algorithm") not in (None, OUR_SPECULATION)
    if speculates and settings.get("device") == "cpu":
        yield "speculative_algorithm", "on a CPU, speculative decoding silently turns greedy"
    if speculates and _has_dp_attention(settings) and _algorithm(settings) == "NGRAM":
        yield "speculative_algorithm", "SGLang does not run it with DP attention"
    if settings.get(FUSION) and model.quirks.engine_fusion_drops_deepstack:
        yield FUSION, f"it leaves out an image's deepstack features; SGLang must run with {NO_FUSION}"
    if model.quirks.engine_refuses_triton:
        for name in ("attention_backend", "prefill_attention_backend", "decode_attention_backend"):
            if settings.get(name) == "triton":
                yield name, "that back end needs attention in a model's first layer"
    caches_states = model.mamba and not settings.get("disable_radix_cache")
    if caches_states and str(settings.get(STATE_CACHE)).startswith("extra_buffer"):
        yield STATE_CACHE, f"it caches wrong Mamba-2 states when prompts share a batch; use {NO_BUFFER}"
    if transport is None:
        return  # the rest matters only to an engine that gets updates
    for name in QUANTISERS:
        is_our_fp8 = name == "quantization" and settings.get(name) == "fp8" and not external
        if settings.get(name) and not is_our_fp8:
            yield name, "it quantises once and then takes no update; only a job's own engines can run in fp8"
    if _has_dp_attention(settings) and settings.get(LOCAL_CONTROL):
        yield LOCAL_CONTROL, "the DP ranks would take an update in different steps, and wait for each other"
    if speculates:
        yield from _unsupported_speculation(settings, transport, external)
    if model.experts and settings.get("moe_runner_backend") in REPACKING_RUNNERS:
        yield "moe_runner_backend", "it repacks the experts once, so no update fits them; use triton"


def _has_dp_attention(settings: Mapping[str, Any]) -> bool:
    return int(settings.get("dp_size") or 1) > 1 and bool(settings.get("enable_dp_attention"))


def _algorithm(settings: Mapping[str, Any]) -> str:
    return str(settings["speculative_algorithm"]).upper()


def _unsupported_speculation(
    settings: Mapping[str, Any], transport: Transport, external: bool
) -> Iterator[tuple[str, str]]:
    supported = ("NGRAM",) if external else ("NGRAM", "EAGLE", "NEXTN")
    if _algorithm(settings) not in supported:
        yield "speculative_algorithm", "updates spare the draft model only under EAGLE in a job's own engines"
    if transport == "disk":
        yield "speculative_algorithm", "an update from disk kills an engine that speculates"
    for name in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc"):
        # It is a number in /server_info, and any text on a command line.
        if not re.fullmatch(r"1(\.0*)?", str(settings.get(name, 1))):
            yield name, "below 1, the samples are not drawn from the policy"


def unsupported_field(model: Architecture) -> str | None:
    """Describe a field of config.json that the trainer honours and SGLang ignores, if there is one."""
    if model.quirks.engine_needs_query_rank and model.latent and not model.latent.query_rank:
        return "config.json: with q_lora_rank=None, SGLang drops this family's q_proj without a word"
    scaling = model.rope_scaling
    if "attention_factor" in scaling:
        assumed = 1 + 0.1 * math.log(max(scaling["factor"], 1))
        if not math.isclose(scaling["attention_factor"], assumed, rel_tol=1e-4):
            return (
                f"config.json: SGLang ignores YaRN's attention_factor={scaling['attention_factor']} and uses "
                f"{assumed:.4f}, so the engines would run another model than the trainer"
            )
    return None
