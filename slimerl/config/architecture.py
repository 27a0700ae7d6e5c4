"""The shape of a model, in the terms that the Plan and the trainer need."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal


@dataclass(frozen=True)
class LayerSpec:
    mixer: Literal["attention"] = "attention"  # what mixes the tokens
    mlp: Literal["dense", "experts"] = "dense"
    window: int | None = None  # of sliding attention


@dataclass(frozen=True)
class Architecture:
    family: str  # config.json's model_type
    layer_specs: tuple[LayerSpec, ...]
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    norm_eps: float
    max_positions: int
    tied: bool
    rope_theta: float
    rope_scaling: dict[str, Any] = field(default_factory=dict)  # empty, or "rope_type" and its parameters
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: int = 0  # in each layer that has any
    experts_per_token: int = 0
    expert_ffn: int = 0
    normalize_top_k: bool = True

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def sliding_window(self) -> int | None:
        """The shortest of any layer."""
        return min((spec.window for spec in self.layer_specs if spec.window), default=None)

    @property
    def longest_context(self) -> int:
        scaling = self.rope_scaling
        factor = scaling["factor"] if scaling.get("rope_type") in ("yarn", "linear") else 0
        stretched = scaling.get("original_max_position_embeddings", self.max_positions) * factor
        return max(self.max_positions, int(stretched))

    @cached_property
    def expert_layers(self) -> int:
        return sum(spec.mlp == "experts" for spec in self.layer_specs)

    @property
    def expert_parameters(self) -> int:
        return self.expert_layers * self.experts * 3 * self.hidden * self.expert_ffn

    @property
    def parameters(self) -> int:
        """Without norms and biases."""
        routers = self.expert_layers * self.hidden * self.experts
        embeddings = self.vocab * self.hidden * (1 if self.tied else 2)
        return self._dense_parameters + routers + self.expert_parameters + embeddings

    @property
    def active_ffn(self) -> int:
        return self.experts_per_token * self.expert_ffn if self.experts else self.ffn

    def forward_flops(self, tokens: int, attended: int, loss_tokens: int) -> int:
        """`attended` counts pairs of a query and a key. The backward pass costs twice as much."""
        linear = self._dense_parameters + self.expert_layers * 3 * self.hidden * self.active_ffn
        attention = 2 * self.layers * self.heads * self.head_dim * attended
        return 2 * (linear * tokens + attention + self.hidden * self.vocab * loss_tokens)

    def differences(self, other: "Architecture") -> Iterator[tuple[str, Any, Any]]:
        """Each name, with our value and the other's. A longer context alone makes no other model."""
        for name in ("family", "layers", "sliding_window", *(each.name for each in fields(self))):
            if name != "max_positions" and getattr(self, name) != getattr(other, name):
                yield name, getattr(self, name), getattr(other, name)

    @property
    def _dense_parameters(self) -> int:
        """Of all attention, and of the MLPs that have no experts."""
        attention = 2 * self.layers * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        return attention + (self.layers - self.expert_layers) * 3 * self.hidden * self.ffn
