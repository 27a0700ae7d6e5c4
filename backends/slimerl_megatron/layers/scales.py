"""Multiplies the residual stream by fixed numbers: after the embedding, or after a layer."""

from typing import Any

import torch
from torch import Tensor


def scale_embedding(embedding: Any, hidden: int) -> None:
    """Multiply the embedding's output by the root of its width. A tied output layer is not affected."""
    embedding.register_forward_hook(lambda module, args, output: output * hidden**0.5)


def scale_layer(layer: Any) -> None:
    """Multiply a layer's whole output by a number that the checkpoint stores, and training leaves alone."""
    scale = torch.ones(1, dtype=layer.config.params_dtype, device=torch.cuda.current_device())
    layer.register_buffer("output_scale", scale)

    def after(module: Any, args: Any, output: Any) -> tuple[Tensor, Tensor | None]:
        hidden, context = output
        return hidden * module.output_scale, context

    layer.register_forward_hook(after)
