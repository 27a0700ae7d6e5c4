"""Rotary embeddings with one row for each token, since a tree's positions repeat."""

import math

import torch
from torch import Tensor

from slimerl.config.architecture import Architecture


class Rope:
    def __init__(self, model: Architecture, device: torch.device) -> None:
        frequencies, self.scale = _frequencies(model)
        self.frequencies = frequencies.to(device)
        # With images, the frequencies take turns at following time, the row and the column.
        sections = model.vision.rope_sections if model.vision else (0, 0, 0)
        self.axes = torch.tensor(
            [i % 3 * (i // 3 < sections[i % 3]) for i in range(len(frequencies))], device=device
        )

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [tokens, rotary_dim / 2] in fp32, of [tokens] or [tokens, 3]."""
        angles = (
            positions[:, None] if positions.ndim == 1 else positions[:, self.axes]
        ).float() * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The start of each head of `x`, [tokens, ..., head_dim]. Interleaved pairs come out in halves."""
    shape = (len(x), *[1] * (x.ndim - 2), -1)
    cos, sin = cos.view(shape), sin.view(shape)
    rotated, *rest = (x,) if (width := 2 * cos.shape[-1]) == x.shape[-1] else x.tensor_split([width], dim=-1)
    first, second = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], dim=-1)


def yarn_scale(model: Architecture, name: str) -> float:
    """By the parameter `name`, of DeepSeek's two. 1 without it."""
    scaling = model.rope_scaling
    return 1 + 0.1 * scaling.get(name, 0) * math.log(max(scaling.get("factor", 1), 1))


def _frequencies(model: Architecture) -> tuple[Tensor, float]:
    plain = 1.0 / model.rope_theta ** (torch.arange(0, model.rotary_dim, 2).float() / model.rotary_dim)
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
            model.rotary_dim * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(model.rope_theta))
            for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
        )
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, model.rotary_dim - 1)
        slowed = ((torch.arange(len(plain)) - first) / max(last - first, 1e-3)).clamp(0, 1)
        scale = 1.0 + 0.1 * math.log(max(factor, 1))
        if scaling.get("mscale") and scaling.get("mscale_all_dim"):
            scale = yarn_scale(model, "mscale") / yarn_scale(model, "mscale_all_dim")
        scale = scaling.get("attention_factor", scale)
    return plain * (1 - slowed) + plain / factor * slowed, scale
