"""What a CPU engine needs beyond its platform plug-in. It applies to this process and those that it forks."""

import json
import multiprocessing
import os
import pkgutil
from pathlib import Path
from typing import Any

import sglang
import torch


def adapt(model: Path) -> None:
    """Must come before SGLang's server is imported."""
    # The readers of its shared-memory queue spin, on cores that the trainer needs.
    os.environ.setdefault("SGLANG_USE_MESSAGE_QUEUE_BROADCASTER", "0")
    _skip_other_models(model)
    _fork_workers()
    _split_as_on_a_gpu()
    _use_only_gloo()
    _check_weights_on_the_cpu()


def _skip_other_models(model: Path) -> None:
    """SGLang would import each of its model files, which takes seconds."""
    family = json.loads((model / "config.json").read_text())["model_type"]
    names = [module.name for module in pkgutil.iter_modules([f"{sglang.__path__[0]}/srt/models"])]
    if family in names:
        others = ",".join(name for name in names if name != family)
        os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", others)


def _fork_workers() -> None:
    """SGLang spawns its workers for CUDA's sake, and each one then imports everything again."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None


def _split_as_on_a_gpu() -> None:
    """For its own CPU kernels, SGLang pads a model's sizes and wants a NUMA node for each TP rank."""
    from sglang.srt.configs import update_config
    from sglang.srt.utils import numa_utils

    update_config.adjust_config_with_unaligned_cpu_tp = lambda model_config, *args: model_config
    numa_utils.init_threads_binding = lambda **kwargs: None


def _use_only_gloo() -> None:
    """Each group of TP ranks would also set up NCCL and a CUDA all-reduce."""
    from sglang.srt.distributed import parallel_state

    make_group = parallel_state.init_model_parallel_group
    plain = {"use_pynccl": False, "use_custom_allreduce": False}
    parallel_state.init_model_parallel_group = lambda *args, **kwargs: make_group(*args, **kwargs | plain)


def _check_weights_on_the_cpu() -> None:
    """SGLang's checker compares on a GPU. It snapshots with .cpu(), which here would be no copy at all."""
    from sglang.srt.utils.weight_checker import WeightChecker

    def snapshot(checker: Any) -> None:
        checker._snapshot_tensors = {name: tensor.detach().clone() for name, tensor in checker._model_state()}

    WeightChecker._snapshot = snapshot
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign,assignment]
