"""SGLang settings that would crash an engine, or train on wrong samples, once its weights are updated."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.plan.plan import Transport

QUANTISERS = ("quantization", "torchao_config", "modelopt_quant", "quantize_and_serve")
REPACKING_RUNNERS = ("flashinfer_trtllm", "flashinfer_trtllm_routed", "experimental_sgl_trtllm", "aiter")


def unsupported_settings(
    settings: Mapping[str, Any], model: Architecture, transport: Transport | None, external: bool
) -> Iterator[tuple[str, str]]:
    """Each setting that cannot work, with the reason. `settings` are named as in /server_info."""
    if int(settings.get("dp_size") or 1) > 1 and not settings.get("enable_dp_attention"):
        yield "dp_size", "SGLang cannot update its own replicas; use more engines, or enable DP attention"
    speculative = str(settings.get("speculative_algorithm") or "").upper()
    if speculative and settings.get("device") == "cpu":
        yield "speculative_algorithm", "on a CPU, speculative decoding silently turns greedy"
    if transport is None:
        return
    for name in filter(settings.get, QUANTISERS):
        if external or (name, settings[name]) != ("quantization", "fp8"):
            yield name, "it quantises once and then takes no update; only a job's own engines can run in fp8"
    if speculative not in ("", "NGRAM", *(() if external else ("EAGLE", "NEXTN"))):
        yield "speculative_algorithm", "updates spare the draft model only under EAGLE in a job's own engines"
    if speculative and transport == "disk":
        yield "speculative_algorithm", "an update from disk kills an engine that speculates"
    for name in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc"):
        if speculative and str(settings.get(name, 1)).rstrip("0").rstrip(".") != "1":
            yield name, "below 1, the samples are not drawn from the policy"
    if model.experts and settings.get("moe_runner_backend") in REPACKING_RUNNERS:
        yield "moe_runner_backend", "it repacks the experts once, so no update fits them; use triton"


def unsupported_field(model: Architecture) -> str | None:
    """A field of config.json that the trainer honours and SGLang ignores."""
    if model.family == "glm4_moe_lite" and model.latent and not model.latent.query_rank:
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
