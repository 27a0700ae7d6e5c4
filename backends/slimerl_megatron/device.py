"""Where the trainer differs between a GPU and a CPU. Megatron assumes CUDA; on a CPU we redirect it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def select(kind: str) -> torch.device:
    if kind == "cuda":
        torch._dynamo.config.recompile_limit = 64  # each model's shapes, with and without gradients
        return torch.device("cuda", torch.cuda.current_device())
    _redirect_to_cpu()
    return torch.device("cpu")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Without making the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def take_peak_memory(device: torch.device) -> dict[str, float]:
    if device.type != "cuda":
        return {}
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return {"peak_memory": peak}


def seed(value: int, device: torch.device, sequence_rank: int) -> None:
    """TP ranks draw the same numbers, unless each has its own part of the sequence."""
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    torch.manual_seed(value + sequence_rank)
    if device.type == "cuda":
        model_parallel_cuda_manual_seed(value)


def fused[F: Callable[..., Any]](function: F) -> F:
    """Compiles for a GPU, once for all token counts. Arguments whose first axis is as long as the first
    argument's count tokens; keyword arguments do not."""
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    @functools.wraps(function)
    def call(*tokens: Tensor, **fixed: Any) -> Any:
        if not tokens[0].is_cuda or len(tokens[0]) < 2:  # sizes 0 and 1 would each be compiled anew
            return function(*tokens, **fixed)
        if not torch.is_grad_enabled():
            tokens = tuple(tensor.detach() for tensor in tokens)  # a view's base would be guarded too
        for tensor in tokens:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tokens, **fixed)

    return call  # type: ignore[return-value]


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b in fp32, with no tensor in between."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)


def grouped_product(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """`rows` [tokens, in], sorted by expert, times `weights` [experts, out, in]."""
    if rows.is_cuda and len(rows):
        ends = counts.to(rows.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(rows, weights.transpose(1, 2), offs=ends)
    return torch.cat(
        [part @ weight.T for part, weight in zip(rows.split(counts.tolist()), weights, strict=True)]
    )


class _Stream:
    """Also stands in for its events."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., "_Stream"]:
        return lambda *args, **kwargs: self


@functools.cache
def _redirect_to_cpu() -> None:
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    def on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args, **kwargs: factory(
            *args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {})
        )

    def cuda_type_name(self: Tensor, *args: Any) -> Any:  # the optimizers compare it
        return Tensor.type(self, *args) if args else Tensor.type(self).replace("torch.", "torch.cuda.")

    def all_gather(outputs: list[Tensor], tensor: Tensor, group: Any = None) -> None:  # gloo's needs equal sizes
        outputs[torch.distributed.get_rank(group)].copy_(tensor)
        for rank, output in enumerate(outputs):
            torch.distributed.broadcast(output, group=group, group_src=rank)

    stream = _Stream()
    patches: list[tuple[Any, str, Any]] = [
        *((torch, name, on_cpu(getattr(torch, name))) for name in ("zeros", "ones", "tensor", "empty")),
        (torch.distributed, "all_gather", all_gather),
        (Tensor, "cuda", lambda self, *args, **kwargs: self),
        (torch.nn.Parameter, "type", cuda_type_name),
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", lambda *args: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "current_stream", lambda *args: stream),
        (torch.cuda, "Stream", _Stream),
        (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
        (random.CudaRNGStatesTracker, "fork", lambda *args, **kwargs: contextlib.nullcontext()),
        (random, "_get_cuda_rng_state", lambda *args, **kwargs: None),
        (random, "_set_cuda_rng_state", lambda *args, **kwargs: None),
        (
            token_dispatcher,
            "maybe_move_tensor_to_cpu",
            lambda x, as_numpy=False, **kwargs: x.numpy() if as_numpy and torch.is_tensor(x) else x,
        ),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
