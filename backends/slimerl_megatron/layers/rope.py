"""Computes rotary embeddings with one row for each token, since a tree's positions repeat."""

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
        axes = [i % 3 if i // 3 < sections[i % 3] else 0 for i in range(len(frequencies))]
        self.axes = torch.tensor(axes, device=device)
        self.windowed = Rope(model.in_windowed_layers, device) if model.windowed else None

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each [tokens, rotary_dim / 2] in fp32.

        `positions` is [tokens], or [tokens, 3] if there are images.
        """
        by_frequency = positions[:, None] if positions.ndim == 1 else positions[:, self.axes]
        angles = by_frequency.float() * self.frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate the start of each head of x, [tokens, ..., head_dim]. Interleaved pairs come out in halves."""
    if not cos.shape[-1]:  # the model has no RoPE
        return x
    shape = (len(x), *[1] * (x.ndim - 2), -1)
    cos = cos.view(shape)
    sin = sin.view(shape)
    width = 2 * cos.shape[-1]
    rotated, *rest = (x,) if width == x.shape[-1] else x.tensor_split([width], dim=-1)
    if interleaved:
        first = rotated[..., ::2]
        second = rotated[..., 1::2]
    else:
        first, second = rotated.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], dim=-1)


def yarn_scale(model: Architecture, name: str) -> float:
    """Return YaRN's scale by the parameter "mscale" or "mscale_all_dim", or 1 if the model lacks it."""
    scaling = model.rope_scaling
    return 1 + 0.1 * scaling.get(name, 0) * math.log(max(scaling.get("factor", 1), 1))


def _frequencies(model: Architecture) -> tuple[Tensor, float]:
    """Return the frequencies, and the scale of the cosines and sines."""
    plain = 1.0 / model.rope_theta ** (torch.arange(0, model.rotary_dim, 2).float() / model.rotary_dim)
    scaling = model.rope_scaling
    if not scaling:
        return plain, 1.0
    if scaling["rope_type"] == "proportional":  # pairs span the whole head, and only the fastest ones turn
        plain[int(scaling["partial_rotary_factor"] * len(plain)) :] = 0
        return plain, 1.0
    trained_length = scaling.get("original_max_position_embeddings", model.max_positions)
    # Each type of scaling slows some share of each frequency by the factor. Linear scaling slows all of it.
    slowed = torch.ones_like(plain)
    scale = 1.0
    if scaling["rope_type"] == "llama3":
        low = scaling["low_freq_factor"]
        high = scaling["high_freq_factor"]
        slowed = ((high - trained_length * plain / (2 * math.pi)) / (high - low)).clamp(0, 1)
    elif scaling["rope_type"] == "yarn":
        slowed = _yarn_ramp(model, trained_length, len(plain))
        scale = _yarn_attention_factor(model)
    return plain * (1 - slowed) + plain / scaling["factor"] * slowed, scale


def _yarn_ramp(model: Architecture, trained_length: int, count: int) -> Tensor:
    """Return the share of each frequency that YaRN slows: none of the fast ones, and all of the slow ones."""

    def index_with(turns: float) -> float:
        """Return the index of the frequency that makes `turns` turns within the trained length."""
        return (
            model.rotary_dim
            * math.log(trained_length / (2 * math.pi * turns))
            / (2 * math.log(model.rope_theta))
        )

    first = index_with(model.rope_scaling.get("beta_fast", 32))
    last = index_with(model.rope_scaling.get("beta_slow", 1))
    if model.rope_scaling.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, model.rotary_dim - 1)
    return ((torch.arange(count) - first) / max(last - first, 1e-3)).clamp(0, 1)


def _yarn_attention_factor(model: Architecture) -> float:
    scaling = model.rope_scaling
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return yarn_scale(model, "mscale") / yarn_scale(model, "mscale_all_dim")
    return 1.0 + 0.1 * math.log(max(scaling["factor"], 1))
