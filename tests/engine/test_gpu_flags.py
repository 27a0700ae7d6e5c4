"""SGLang's own checks take the flags that a Plan gives each family, when torch reports a GPU."""

import json
import os
import sys
from types import SimpleNamespace

import pytest

from slimerl.plan.server_flags import as_argv
from slimerl.types.engine import DECODE_KERNELS, ONE_GPU, SPECULATE
from testkit.own_process import in_own_process
from tests.plan.helpers import machines, plan_for

pytestmark = pytest.mark.slow

FAMILIES = (
    "qwen3",
    "qwen3_5_moe",
    "qwen3_next",
    "minimax_m2",
    "phi3",
    "gemma3",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "deepseek_v3",
    "nemotron_h",
    "gpt_oss",
    "gemma4",
)
DP_ATTENTION = "--sglang-enable-dp-attention --sglang-dp-size 2"
TWO_RANKS = (
    "--debug-single-gpu",
    f"--debug-single-gpu {DP_ATTENTION} --sglang-ep-size 2 --use-rollout-routing-replay",
    f"{DP_ATTENTION} --sglang-moe-a2a-backend deepep",
)


def _resolved(launches):
    """Return each launch's attention back ends, and the sizes of the first one's prefill graphs."""
    import torch
    from sglang.srt import server_args
    from sglang.srt.models import registry  # noqa: F401 (later, it would load CUDA kernels)

    from slimerl_sglang import prefill_graphs

    card = SimpleNamespace(major=9, minor=0, total_memory=80 << 30, name="H100", multi_processor_count=132)
    torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
    torch.cuda.get_device_capability = lambda *args, **kwargs: (9, 0)
    torch.cuda.get_device_properties = lambda *args, **kwargs: card
    server_args.get_device_memory_capacity = lambda *args: 81559
    for each in vars(sys.modules["sglang.srt.utils.common"]).values():
        if type(each).__name__ == "_lru_cache_wrapper":
            each.cache_clear()
    os.environ["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    prefill_graphs.register()
    settings = [server_args.prepare_server_args(argv) for argv in launches]
    return [each.get_attention_backends() for each in settings], settings[0].cuda_graph_config.prefill.bs


def _launch(model, flags="", ranks=1):
    config = json.loads((model / "config.json").read_text())
    flags = f"{flags} --rollout-num-gpus-per-engine {ranks}"
    (engine,) = plan_for(config, flags, machines(ranks)).generation.engines
    ours = (DECODE_KERNELS, ONE_GPU, SPECULATE)
    sglangs = {name: words for name, words in engine.server_flags.items() if name not in ours}
    return ["--model-path", str(model), "--tp-size", str(ranks), *as_argv(sglangs)]


def test_the_back_ends_and_the_prefill_graphs_on_hopper(tiny_model):
    launches = []
    for family in FAMILIES:
        sizes = {} if family in ("glm4_moe_lite", "deepseek_v3") else {"head_dim": 64}
        launches.append(_launch(tiny_model(family, **sizes)))
    launches += [_launch(tiny_model("qwen3_moe", head_dim=64), flags, ranks=2) for flags in TWO_RANKS]
    chosen, prefill_sizes = in_own_process(_resolved, launches)
    by_family = [("fa3", "triton")] * 8 + [("fa3", "fa3")] * 3 + [("triton", "triton")] * 2
    assert chosen == by_family + [("fa3", "triton")] * len(TWO_RANKS)
    assert len(prefill_sizes) == 20
    assert (prefill_sizes[0], prefill_sizes[-1]) == (2, 8192)


def _kernels_compiled_ahead(engines):
    """Return the names under which SGLang would cache the kernels of each engine, on Hopper."""
    import tvm_ffi.cpp
    from sglang.kernels.jit.utils.arch import override_jit_cuda_arch

    from slimerl_sglang.compile_ahead import builds_for

    os.environ["TVM_FFI_CACHE_DIR"] = os.devnull
    tvm_ffi.cpp.load_inline = lambda name, **sources: name.removeprefix("sgl_kernel_jit_").rsplit("_", 1)[0]
    with override_jit_cuda_arch(9, 0):
        return [sorted(build() for build in builds_for(settings)) for settings in engines]


def test_the_kernels_that_are_compiled_ahead_are_those_that_engines_on_a_gpu_have_built(tiny_model):
    plain = {
        "model_path": tiny_model("qwen3", head_dim=128, num_attention_heads=4, num_key_value_heads=2),
        "tp_size": 1,
        "dp_size": 1,
        "enable_dp_attention": False,
        "kv_cache_dtype": "auto",
    }
    changes = (
        {},
        {"tp_size": 4},
        {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True},
        {"kv_cache_dtype": "fp8_e4m3"},
    )
    engines = [SimpleNamespace(**plain | change) for change in changes]
    one_rank, tp, dp, fp8 = in_own_process(_kernels_compiled_ahead, engines)
    assert fp8 == [
        "activation_bf16_t_true",
        "clamp_position_int64_t",
        "fused_rope_true_128_true_bf16_t_bf16_t",
        "qknorm_128_true_bf16_t",
    ]
    assert one_rank == dp == sorted([*fp8, "kvcache_512_512_true"])
    assert tp == sorted([*fp8, "kvcache_256_256_true"])
