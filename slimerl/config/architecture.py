"""The shape of a model, in the terms that the Plan and the trainer need."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Architecture:
    family: str  # config.json's model_type
    layers: int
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
    sliding_window: int | None = None
    experts: int = 0  # in every layer; 0 in a dense model
    experts_per_token: int = 0
    expert_ffn: int = 0
    normalize_top_k: bool = True

    @property
    def attention_parameters(self) -> int:
        """In one layer."""
        return 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)

    @property
    def expert_parameters(self) -> int:
        return self.layers * self.experts * 3 * self.hidden * self.expert_ffn

    @property
    def parameters(self) -> int:
        """Without norms and biases."""
        mlp = self.hidden * self.experts if self.experts else 3 * self.hidden * self.ffn
        embeddings = self.vocab * self.hidden * (1 if self.tied else 2)
        return self.layers * (self.attention_parameters + mlp) + self.expert_parameters + embeddings

    @property
    def active_ffn(self) -> int:
        return self.experts_per_token * self.expert_ffn if self.experts else self.ffn

    def forward_flops(self, tokens: int, attended: int, loss_tokens: int) -> int:
        """`attended` counts pairs of a query and a key. The backward pass costs twice as much."""
        linear = self.attention_parameters + 3 * self.hidden * self.active_ffn
        attention = 2 * self.heads * self.head_dim * attended
        return 2 * (self.layers * (linear * tokens + attention) + self.hidden * self.vocab * loss_tokens)
