"""Rotary embeddings with one row for each token, since a tree's positions repeat."""

import math

import torch
from torch import Tensor

from slimerl.config.architecture import Architecture


class Rope:
    def __init__(self, model: Architecture, device: torch.device) -> None:
        frequencies, self.scale = _frequencies(model)
        self.frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [tokens, head_dim / 2] in fp32."""
        angles = positions.float()[:, None] * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [tokens, ..., head_dim]."""
    shape = (len(x), *[1] * (x.ndim - 2), -1)
    cos, sin = cos.view(shape), sin.view(shape)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _frequencies(model: Architecture) -> tuple[Tensor, float]:
    plain = 1.0 / model.rope_theta ** (torch.arange(0, model.head_dim, 2).float() / model.head_dim)
    scaling = model.rope_scaling
    if not scaling:
        return plain, 1.0
    factor, scale = scaling["factor"], 1.0
    trained = scaling.get("original_max_position_embeddings", model.max_positions)
    # Each kind slows some share of each frequency by the factor.
    slowed = torch.ones_like(plain)
    if scaling["rope_type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = ((high - trained * plain / (2 * math.pi)) / (high - low)).clamp(0, 1)
    elif scaling["rope_type"] == "yarn":
        first, last = (
            model.head_dim * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(model.rope_theta))
            for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
        )
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, model.head_dim - 1)
        slowed = ((torch.arange(len(plain)) - first) / max(last - first, 1e-3)).clamp(0, 1)
        scale = scaling.get("attention_factor", 1.0 + 0.1 * math.log(max(factor, 1)))
    return plain * (1 - slowed) + plain / factor * slowed, scale
