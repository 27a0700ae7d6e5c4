"""The environment variables of trainer ranks and engines, where the two must agree or a default hurts."""

import os

from slimerl.plan.mode import Mode
from slimerl.plan.plan import ON_A_CPU, Device, Environment
from slimerl.types.errors import UsageError

CUMEM = "NCCL_CUMEM_ENABLE"  # how NCCL shares buffers: a broadcast fails if its two ends differ
ENGINE_DEFAULTS = {
    # An engine would end itself if its GPUs have unequal room, as they do beside unequal pipeline stages,
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    # and if its count of the KV pool slips. Both now only warn.
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0",
}
# glibc would hand each large tensor back to the kernel, and a long micro-batch would fault it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
KERNEL_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "SGLANG_DG_CACHE_DIR": "deep-gemm",
    "SGLANG_CACHE_DIR": "sglang",
    "CUDA_CACHE_PATH": "cuda",
}
NVLINK_BETWEEN_NODES = ("GB200", "GB300")


def trainer_environment(mode: Mode, offload: bool) -> Environment:
    variables = {"OMP_NUM_THREADS": str(mode.threads(len(mode.layout.trainer)))}
    if mode.device == "cpu":
        return Environment(
            variables | ON_A_CPU | mode.config.cluster.train_env_vars, defaults=KEEP_FREED_MEMORY
        )
    if mode.config.model.deterministic:
        variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return Environment(
        variables | _kernel_caches(mode) | mode.config.cluster.train_env_vars | _nccl_variables(mode),
        memory_saver=offload,
        defaults={CUMEM: _default_cumem(mode)},
        # CUDA IPC of an expandable segment needs a system call that containers often deny.
        ordinary_segments=offload or mode.takes_turns,
    )


def engine_environment(mode: Mode, offload: bool) -> Environment:
    threads = mode.threads(max(sum(map(len, mode.layout.engines)), 1))
    alone = server_environment(mode.device, threads)
    if mode.config.model.train_vision_tower:  # no weight update empties its cache of image features
        alone.variables["SGLANG_VLM_CACHE_SIZE_MB"] = "0"
    if mode.device == "cpu":
        return alone
    return Environment(
        alone.variables | _kernel_caches(mode) | _nccl_variables(mode),
        defaults=alone.defaults | {CUMEM: _default_cumem(mode)},
        ordinary_segments=offload,
    )


def server_environment(device: Device, threads: int) -> Environment:
    """Of an engine that knows of no job."""
    variables = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}  # we give it its length
    if device == "cuda":
        return Environment(variables, defaults=ENGINE_DEFAULTS | {CUMEM: "0"})
    variables |= ON_A_CPU | {"SLIMERL_CPU_ENGINE": "1", "OMP_NUM_THREADS": str(threads)}
    variables["SGLANG_MAMBA_CONV_DTYPE"] = "float32"  # it does not follow --dtype
    return Environment(variables, defaults=ENGINE_DEFAULTS)


def _kernel_caches(mode: Mode) -> dict[str, str]:
    folder = mode.config.cluster.kernel_cache_dir
    return (
        {name: os.path.abspath(f"{folder}/{part}") for name, part in KERNEL_CACHES.items()} if folder else {}
    )


def _nccl_variables(mode: Mode) -> dict[str, str]:
    """Those of --train-env-vars reach the engines too, since a broadcast has one end in each."""
    given = mode.config.cluster.train_env_vars
    shared = {name: given[name] for name in given if name.startswith("NCCL_") and name != "NCCL_HOSTID"}
    if "enable-symm-mem" in mode.config.server_flags and shared.setdefault(CUMEM, "1") != "1":
        raise UsageError(f"--sglang-enable-symm-mem needs {CUMEM}=1, but --train-env-vars sets it otherwise")
    return shared


def _default_cumem(mode: Mode) -> str:
    """What SGLang would choose for these engines."""
    spans_nodes = any(slots[0].bundle != slots[-1].bundle for slots in mode.layout.engines)
    linked = any(name in mode.hardware.largest.gpu_name.upper() for name in NVLINK_BETWEEN_NODES)
    return "1" if spans_nodes and linked else "0"
