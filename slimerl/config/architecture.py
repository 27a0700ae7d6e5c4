"""The shape of a model, in the terms that the Plan and the trainer need."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal


@dataclass(frozen=True)
class LayerSpec:
    mixer: Literal["attention", "latent", "delta_net"] = "attention"  # what mixes the tokens
    mlp: Literal["dense", "experts"] = "dense"
    window: int | None = None  # of sliding attention


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of a gated delta net, which keeps a state of fixed size in place of keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # of its convolution

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of its input projection: queries, keys, values, output gates, write strengths and decays."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return keys, keys, values, values, self.value_heads, self.value_heads


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention. A key is `head_dim` wide, with its rotated part."""

    query_rank: int | None
    kv_rank: int
    value_dim: int


@dataclass(frozen=True)
class SigmoidRouting:
    """DeepSeek's router. A bias that is not trained helps to choose groups of experts, and then experts."""

    groups: int
    chosen_groups: int
    scale: float


@dataclass(frozen=True)
class Vision:
    """How images enter the language model."""

    start_token: int
    image_token: int  # stands in for each of an image's features
    end_token: int
    video_token: int
    rope_sections: tuple[int, ...]  # how many frequencies follow time, the row and the column
    parameters: int  # of the tower, roughly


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
    rotary_share: float = 1.0  # of a head
    rope_interleaved: bool = False  # it pairs neighbours, and not halves
    qkv_bias: bool = False
    linear_bias: bool = False  # on attention's output, the router and the experts
    qk_norm: bool = False
    zero_centred_norms: bool = False  # they scale by 1 + weight
    joined_gate_and_up: bool = False  # in the checkpoint
    post_norms: bool = False  # on what attention and the MLP add to the residual
    output_gate: bool = False  # on attention
    sinks: bool = False
    delta_net: DeltaNet | None = None
    latent: Latent | None = None
    experts: int = 0  # in each layer that has any
    experts_per_token: int = 0
    expert_ffn: int = 0
    normalize_top_k: bool = True
    sigmoid_routing: SigmoidRouting | None = None
    swiglu_limit: float | None = None  # of gpt-oss's clamped experts
    shared_ffn: int = 0  # of the expert that every token passes
    shared_gate: bool = False
    vision: Vision | None = None
    quantised: str | None = field(default=None, compare=False)  # how the checkpoint is stored
    untrained: tuple[str, ...] = field(default=(), compare=False)  # prefixes of tensors that an export copies

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share + 1e-6)

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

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

    @cached_property
    def attention_layers(self) -> int:
        return sum(spec.mixer != "delta_net" for spec in self.layer_specs)

    @property
    def expert_parameters(self) -> int:
        return self.expert_layers * self.experts * 3 * self.hidden * self.expert_ffn

    @property
    def parameters(self) -> int:
        """Without norms, biases, convolutions and what is not trained."""
        routers = self.expert_layers * self.hidden * (self.experts + self.shared_gate)
        return self._dense_parameters + routers + self.expert_parameters + self.embeddings

    @property
    def embeddings(self) -> int:
        """Their parameters, with those of the output layer."""
        return self.vocab * self.hidden * (1 if self.tied else 2)

    @property
    def active_ffn(self) -> int:
        return self.experts_per_token * self.expert_ffn if self.experts else self.ffn

    def forward_flops(self, tokens: int, attended: int, loss_tokens: int) -> int:
        """`attended` counts pairs of a query and a key. The backward pass costs twice as much."""
        linear = self._dense_parameters + self.expert_layers * 3 * self.hidden * self.active_ffn
        attention = self.attention_layers * self.heads * (self.head_dim + self.value_dim) * attended
        return 2 * (linear * tokens + attention + self.hidden * self.vocab * loss_tokens)

    def differences(self, other: "Architecture") -> Iterator[tuple[str, Any, Any]]:
        """Each name, with our value and the other's. A longer context alone makes no other model."""
        compared = (each.name for each in fields(self) if each.compare and each.name != "max_positions")
        for name in ("family", "layers", "sliding_window", *compared):
            if getattr(self, name) != getattr(other, name):
                yield name, getattr(self, name), getattr(other, name)

    @cached_property
    def _dense_parameters(self) -> int:
        """Of all that is in a layer, but for routers and routed experts."""
        mixers = self.attention_layers * self._attention_parameters
        if net := self.delta_net:
            mixers += (self.layers - self.attention_layers) * self.hidden * (sum(net.sizes) + net.sizes[2])
        units = (self.layers - self.expert_layers) * self.ffn + self.expert_layers * self.shared_ffn
        return mixers + 3 * self.hidden * units

    @property
    def _attention_parameters(self) -> int:
        queries, output = self.heads * self.head_dim, self.heads * self.value_dim
        if not (latent := self.latent):
            keys = self.kv_heads * self.head_dim
            return self.hidden * (queries * (1 + self.output_gate) + 2 * keys + output)
        query = latent.query_rank * (self.hidden + queries) if latent.query_rank else self.hidden * queries
        expanded = queries - self.heads * self.rotary_dim + output
        return query + self.hidden * (latent.kv_rank + self.rotary_dim + output) + latent.kv_rank * expanded
