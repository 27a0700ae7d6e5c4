"""Lets SGLang 0.5.17 read a Qwen3-VL with experts that transformers 5 has saved.

The releases stack the experts as [experts, inputs, outputs], and SGLang knows only that. transformers reads
either order, and saves [experts, outputs, inputs].
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sglang.srt.plugins.hook_registry import HookType
from torch import Tensor

from slimerl_sglang.hooks import add_hook

type Weights = Iterable[tuple[str, Tensor]]

LOADER = "sglang.srt.models.qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration.load_weights"
HIDDEN_AXES = {"gate_up_proj": 1, "down_proj": 2}  # as released


def register() -> None:
    """Register the hook, before the engine builds its model."""
    add_hook(LOADER, _load_as_released, HookType.AROUND)


def _load_as_released(load_weights: Callable[..., None], model: Any, weights: Weights) -> None:
    load_weights(model, _as_released(weights, model.config.hidden_size))


def _as_released(weights: Weights, hidden: int) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        axis = HIDDEN_AXES.get(name.rpartition(".mlp.experts.")[2])
        if axis and tensor.shape[axis] != hidden:
            tensor = tensor.transpose(1, 2)
        yield name, tensor
