"""Megatron assumes CUDA. On a CPU, this redirects those calls, within the rank's own process."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Stream:
    """Also stands in for its events."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., "_Stream"]:
        return lambda *args, **kwargs: self


@functools.cache
def redirect_to_cpu() -> None:
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    def on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args, **kwargs: factory(
            *args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {})
        )

    def cuda_type_name(self: Tensor, *args: Any) -> Any:  # the optimizers compare it
        return Tensor.type(self, *args) if args else Tensor.type(self).replace("torch.", "torch.cuda.")

    def all_gather(outputs: list[Tensor], tensor: Tensor, group: Any = None) -> None:
        """gloo's needs equal sizes, and experts get unequal numbers of tokens."""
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
