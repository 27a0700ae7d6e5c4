"""Knows SGLang's flags: those that every engine of ours gets, and those that a user may not set."""

import json

from slimerl.config.architecture import Architecture, overlaid
from slimerl.config.flags import Flags
from slimerl.plan.hardware import Node
from slimerl.plan.memory import CPU_CACHE_TOKENS
from slimerl.plan.plan import Device, dtype_on
from slimerl.types.engine import DECODE_KERNELS, ONE_ADAPTER
from slimerl.types.errors import UsageError

CONTEXT_MARGIN = 8  # SGLang stops 2 tokens short of its length, and takes prompts 6 short
DETERMINISTIC = {"enable-deterministic-inference", "rl-on-policy-target"}
SHARED_PREFIX_HEAD_DIMS = (64, 128, 256)  # our attention kernel is faster than SGLang's at these sizes
OVERRIDES = "json-model-override-args"
BF16_CACHES = ("auto", "bf16", "bfloat16")
FP8_CACHES = ("fp8_e4m3", "fp8_e5m2")
ATTENTION_BACKENDS = ("attention-backend", "prefill-attention-backend", "decode-attention-backend")
# These lay the cache out in another way, bring scales of their own, or keep keys beyond a flush.
NOT_WITH_OUR_FP8_CACHE = (
    "dcp-size",
    "decode-context-parallel-size",
    "enable-page-major-kv-layout",
    "enable-unified-memory",
    "quantization-param-path",
    "hicache-storage-backend",
    "enable-lmcache",
    "enable-flexkv",
    "disaggregation-mode",
)

# The flags that a user may not set, each in all of its spellings, and what to do instead.
RESERVED = {
    ("model-path", "model", "config"): "use --hf-checkpoint",
    ("tp-size", "tensor-parallel-size", "tp"): "use --rollout-num-gpus-per-engine",
    ("pp-size", "pipeline-parallel-size"): "use --rollout-num-gpus-per-engine",
    ("host", "port", "nnodes", "node-rank", "base-gpu-id", "gpu-id-step"): "placement sets it",
    ("dist-init-addr", "nccl-init-addr", "nccl-port"): "placement sets it",
    ("api-key", "admin-api-key"): "a key on a command line leaks; set SLIMERL_ENGINE_KEY",
    ("tokenizer-worker-num",): "further workers would not check the key",
    ("device",): "use --device",
    ("random-seed",): "use --seed",
    ("enable-memory-saver",): "use --offload-rollout",
    ("enable-return-routed-experts",): "use --use-rollout-routing-replay",
}


def server_flags(user: Flags, device: Device, context: int, model: Architecture, ours: Flags) -> Flags:
    """Return an engine's flags: the defaults, overridden by `ours`, which `user` overrides in turn.

    `context` is the context length of training. An evaluation or a plug-in may use the model's full length.
    """
    for names, instead in RESERVED.items():
        for name in names:
            if name in user:
                raise UsageError(f"--sglang-{name} cannot be set: {instead}")
    _check_cache_dtype(user, device, model)
    longest = model.longest_context + CONTEXT_MARGIN + drafted_tokens(user)
    flags: Flags = {
        "device": (device,),
        "dtype": (dtype_on(device),),
        "context-length": (str(longest),),  # SGLang's default omits YaRN's factor
        # SGLang's warm-up would lack the API key. The rollout manager runs a wider warm-up.
        "skip-server-warmup": (),
        "log-level-http": ("warning",),
    }
    if device == "cpu":
        deterministic = "enable-deterministic-inference" in ours | user
        flags |= _cpu_flags(model, context, deterministic)
    elif model.quirks.engine_fusion_drops_deepstack:  # SGLang turns it on by itself under TP
        flags["enforce-disable-flashinfer-allreduce-fusion"] = ()
    flags |= model.quirks.engine_flags | ours | user
    if fields := overlaid(model.implied_fields, _overridden_fields(ours) | _overridden_fields(user)):
        flags[OVERRIDES] = (json.dumps(fields),)
    return flags


def _overridden_fields(flags: Flags) -> dict[str, object]:
    """Return the fields of config.json that these flags override."""
    text = " ".join(flags.get(OVERRIDES, ("{}",)))
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError):
        raise UsageError(f"--sglang-{OVERRIDES} {text} is not a JSON object") from None


def check_same_rope(user: Flags) -> None:
    """Refuse an override of RoPE in an engine that the trainer updates. Qwen's model cards suggest one."""
    fields = _overridden_fields(user)
    text = fields.get("text_config")
    for name in (*fields, *(text if isinstance(text, dict) else ())):
        if "rope" in name or "rotary" in name:
            raise UsageError(
                f"--sglang-{OVERRIDES} would change {name} in the engines, but not in the trainer; "
                "set it in the config.json of --hf-checkpoint"
            )


def _check_cache_dtype(user: Flags, device: Device, model: Architecture) -> None:
    dtype = cache_dtype(user)
    if dtype not in FP8_CACHES:
        return
    if device == "cpu":
        raise UsageError(f"--sglang-kv-cache-dtype {dtype} needs a GPU")
    if not model.quirks.keys_fit_fp8:
        raise UsageError(
            f"--sglang-kv-cache-dtype {dtype} cannot work for {model.family}: its keys have biases that "
            "leave FP8 no precision for the rest, and the model then writes nonsense"
        )


def _cpu_flags(model: Architecture, context: int, deterministic: bool) -> Flags:
    flags: Flags = {
        "sampling-backend": ("pytorch",),
        "grammar-backend": ("none",),
        "disable-overlap-schedule": (),
        "sleep-on-idle": (),  # an idle scheduler would spin on a core that the trainer needs
        "max-total-tokens": (str(max(context + 64, CPU_CACHE_TOKENS)),),
        "max-running-requests": ("256",),
    }
    flags |= model.quirks.cpu_engine_flags
    if deterministic:  # a CPU's kernels round by the batch's shape
        flags["max-running-requests"] = ("1",)
        flags["disable-radix-cache"] = ()
        flags["attention-backend"] = ("torch_native",)
    if model.vision:
        flags["mm-attention-backend"] = ("sdpa",)
        flags["disable-fast-image-processor"] = ()
    return flags


def installed_kernel_flags(flags: Flags, node: Node, model: Architecture) -> Flags:
    """Return the flags that keep an engine to installed kernels, given its other flags.

    On a B200, SGLang would choose TensorRT-LLM's kernels, which FlashInfer downloads at their first use.
    """
    if not node.is_b200:
        return {}
    chosen: Flags = {}
    if model.experts:
        chosen["moe-runner-backend"] = ("triton",)
    if model.quirks.engine_refuses_flashinfer:
        chosen["attention-backend"] = ("triton",)
    elif not flags.keys() & DETERMINISTIC:  # a deterministic engine already picks an installed back end
        chosen["attention-backend"] = ("flashinfer",)
    return chosen


def decode_flags(flags: Flags, device: Device, model: Architecture) -> Flags:
    """Return the flags that turn our decode kernels on where they apply, given the engine's other flags."""
    if device == "cpu" or flags.keys() & DETERMINISTIC or "speculative-algorithm" in flags:
        return {}
    chosen: Flags = {DECODE_KERNELS: ()}
    if cache_dtype(flags) in FP8_CACHES and not fp8_cache_obstacle(flags, model):
        for name in NOT_WITH_OUR_FP8_CACHE:
            if name in flags:
                raise UsageError(
                    f"--sglang-{name} cannot work with slimerl's FP8 cache; leave one of the two out, "
                    "or add --disable-decode-kernels for SGLang's"
                )
        return chosen | {"attention-backend": ("triton",), "decode-attention-backend": ("triton",)}
    shares_prefixes = "disable-radix-cache" not in flags and cache_dtype(flags) in BF16_CACHES
    heads_fit = not model.latent and model.head_dim in SHARED_PREFIX_HEAD_DIMS
    if shares_prefixes and heads_fit and not model.quirks.engine_refuses_triton:
        chosen["decode-attention-backend"] = ("triton",)
        # Once a decode back end is named, SGLang no longer picks a prefill back end that supports sinks.
        if model.sinks:
            chosen["attention-backend"] = ("triton",)
    return chosen


def cache_dtype(flags: Flags) -> str:
    """Return the type of an engine's cache, as SGLang's flag spells it."""
    return " ".join(flags.get("kv-cache-dtype", ["auto"]))


def fp8_cache_obstacle(flags: Flags, model: Architecture) -> str | None:
    """Return what keeps our kernels from an engine's FP8 cache, given the flags that the user chose."""
    if cache_dtype(flags) != "fp8_e4m3":
        return "ours is fp8_e4m3, which is as small and rounds half as much"
    if flags.keys() & DETERMINISTIC or "speculative-algorithm" in flags:
        return "our kernels are off in a deterministic engine, and under SGLang's speculation"
    if model.latent or model.head_dim not in SHARED_PREFIX_HEAD_DIMS:
        return "ours is for heads of 64, 128 or 256, and not for latent attention"
    if model.quirks.engine_refuses_triton:
        return f"ours needs SGLang's Triton back end, which cannot run {model.family}"
    for name in ATTENTION_BACKENDS:
        if flags.get(name, ("triton",)) != ("triton",):
            return f"ours needs --sglang-{name} triton, or no such flag"
    return None


def adapter_flags(ours: Flags, user: Flags) -> Flags:
    """Return the flag that turns on our matrix products for a single adapter, where they apply."""
    if "enable-lora" not in ours:
        return {}
    if user.keys() & {"lora-backend", "max-lora-rank", "max-loras-per-batch", "lora-paths"}:
        return {}  # our products need the pool of adapters that we ask for
    if (ours | user).keys() & DETERMINISTIC:
        return {}  # the rounding of our products depends on the batch's shape
    return {ONE_ADAPTER: ()}


def has_draft(flags: Flags) -> bool:
    """Tell whether the engine speculates with a second model."""
    algorithm = flags.get("speculative-algorithm")
    return algorithm is not None and " ".join(algorithm).upper() != "NGRAM"


def drafted_tokens(flags: Flags) -> int:
    """Return the most tokens that a draft proposes, which SGLang counts against the context."""
    # Where a flag is not given, SGLang chooses at most these values.
    steps = whole_number(flags, "speculative-num-steps") or 5
    width = whole_number(flags, "speculative-eagle-topk") or 4
    tokens = whole_number(flags, "speculative-num-draft-tokens") or 8
    return max(steps * width, tokens) if has_draft(flags) else 0


def whole_number(flags: Flags, name: str) -> int | None:
    """Return the value of a flag that takes one whole number, or None if it is not given."""
    if name not in flags:
        return None
    return parse_whole_number(name, " ".join(flags[name]))


def parse_whole_number(name: str, text: str) -> int:
    """Return a value of the flag `name` as a number, or refuse it."""
    if not text.isdecimal():
        raise UsageError(f"--sglang-{name} takes a whole number, but got {text!r}")
    return int(text)


def as_argv(flags: Flags) -> list[str]:
    """Return flags as the words of a command line."""
    argv = []
    for name, values in flags.items():
        argv += [f"--{name}", *values]
    return argv
