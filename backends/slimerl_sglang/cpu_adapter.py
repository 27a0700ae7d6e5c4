"""Adapts SGLang to a CPU where its platform plug-in cannot. This holds for the process and its forks."""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slimerl_sglang import cpu_kernels, cpu_mamba, cpu_parallel
from slimerl_sglang.release import PINNED

KERNELS = {  # by SGLang's file for the model
    "qwen3_5": cpu_kernels.for_delta_nets,
    "qwen3_next": cpu_kernels.for_grouped_delta_nets,
    "nemotron_h": cpu_mamba.for_nemotron,
    "minimax_m2": cpu_kernels.for_joint_norms,
    "deepseek_v2": cpu_kernels.for_latent_attention,
    "glm4_moe_lite": cpu_kernels.for_latent_attention,
    "gpt_oss": cpu_kernels.for_sinks,
    "gemma4_mm": cpu_kernels.for_gemma_4,
}


def adapt() -> None:
    """Make the changes that every model needs. Call it before importing SGLang's server."""
    # The readers of its shared-memory queue spin, on cores that the trainer needs.
    os.environ.setdefault("SGLANG_USE_MESSAGE_QUEUE_BROADCASTER", "0")
    _fork_workers()
    _split_as_on_a_gpu()
    _use_only_gloo()
    _check_weights_on_the_cpu()
    _never_pin_memory()
    _sample_by_seeds()
    if PINNED:
        cpu_parallel.adapt()


def replace_kernels(model_file: str) -> None:
    """Put plain torch in place of the GPU kernels that this model's file calls."""
    if model_file in KERNELS:
        KERNELS[model_file]()


def _fork_workers() -> None:
    """Fork the workers. SGLang spawns them for CUDA's sake, and each then imports everything again."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None


def _split_as_on_a_gpu() -> None:
    """Stop SGLang from padding a model's sizes and binding TP ranks to NUMA nodes for its CPU kernels."""
    from sglang.srt.configs import update_config
    from sglang.srt.utils import numa_utils

    update_config.adjust_config_with_unaligned_cpu_tp = lambda model_config, *args: model_config
    numa_utils.init_threads_binding = lambda **kwargs: None


def _use_only_gloo() -> None:
    """Stop each group of TP ranks from also setting up NCCL and a CUDA all-reduce."""
    from sglang.srt.distributed import parallel_state

    make_group = parallel_state.init_model_parallel_group
    plain = {"use_pynccl": False, "use_custom_allreduce": False}
    parallel_state.init_model_parallel_group = lambda *args, **kwargs: make_group(*args, **kwargs | plain)


def _check_weights_on_the_cpu() -> None:
    """Make SGLang's weight checker compare on the CPU, and copy the weights that it takes a snapshot of."""

    def snapshot(checker: Any) -> None:
        checker._snapshot_tensors = {name: tensor.detach().clone() for name, tensor in checker._model_state()}

    if PINNED:
        from sglang.srt.utils.weight_checker import WeightChecker

        WeightChecker._snapshot = snapshot
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign,assignment]


def _sample_by_seeds() -> None:
    """Let SGLang's deterministic mode run without its Triton kernels for hashes and matrix products."""
    from sglang.srt import server_args
    from sglang.srt.layers import sampler
    from sglang.srt.model_executor.model_runner import ModelRunner

    def noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        rows = []
        for seed, position in zip(seeds.tolist(), positions.tolist(), strict=True):
            generator = np.random.default_rng((seed, position))
            rows.append(generator.integers(1, 2**32 - 1, len(columns)))
        return torch.from_numpy(np.stack(rows))

    if PINNED:
        server_args.add_deterministic_attention_backend_choices(["torch_native"])
        server_args.add_radix_supported_deterministic_attention_backend_choices(["torch_native"])
        ModelRunner.maybe_enable_batch_invariant_mode = lambda runner: None
        sampler.murmur_hash32 = noise


def _never_pin_memory() -> None:
    """Ignore requests for pinned memory, which needs a GPU. Adapters and recorded routes make them."""

    def unpinned(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    for name in ("empty", "zeros", "tensor"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor, *args: tensor  # type: ignore[method-assign,assignment]
