"""Describes a model: its shape, and the counts that the Plan and the trainer derive from it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from slimerl.config.model_parts import (
    DeltaNet,
    Latent,
    LayerSpec,
    Mamba,
    MtpLayer,
    Recurrent,
    SigmoidRouting,
    Vision,
    WindowedAttention,
)
from slimerl.config.quirks import Quirks


@dataclass(frozen=True)
class Architecture:
    """A model as its config.json describes it."""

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
    rotary_share: float = 1.0  # the share of a head's dimensions that RoPE rotates; 0 without RoPE
    rope_interleaved: bool = False  # RoPE rotates neighbouring dimensions together, not two halves
    qkv_bias: bool = False
    linear_bias: bool = False  # on attention's output, the router and the experts
    qk_norm: bool = False
    joint_qk_norm: bool = False  # one norm spans all query heads, and another all key heads
    zero_centred_norms: bool = False  # norms scale by 1 + weight
    joined_qkv: bool = False  # the checkpoint stores the query, key and value projections as one tensor
    joined_gate_and_up: bool = False  # the checkpoint stores the gate and up projections as one tensor
    ungated_mlps: bool = False  # each MLP and each expert is down(relu(up(x)) ** 2)
    post_norms: bool = False  # on what attention and the MLP add to the residual
    output_gate: bool = False  # on attention
    sinks: bool = False  # each head has a learned logit that takes a part of its attention
    attention_scale: float | None = None  # of attention's logits, if it is not head_dim ** -0.5
    value_norm: bool = False  # a norm without a weight, on each value head
    keys_are_values: bool = False  # in full layers, one projection gives both, before their norms
    windowed: WindowedAttention | None = None  # with it, kv_heads, head_dim and RoPE are the full layers'
    gelu: bool = False  # MLPs and experts gate by GELU's tanh form, and not by SiLU
    scaled_embedding: bool = False  # by the root of `hidden`; a tied output layer is not scaled
    scaled_layers: bool = False  # a stored number multiplies each layer's whole output
    logit_cap: float | None = None  # a logit x becomes cap * tanh(x / cap), before the temperature
    delta_net: DeltaNet | None = None
    mamba: Mamba | None = None
    latent: Latent | None = None
    experts: int = 0  # in each layer that has any
    experts_per_token: int = 0
    expert_ffn: int = 0
    expert_latent: int = 0  # the width to which tokens are projected for the routed experts, if they are
    transposed_experts: bool = False  # a checkpoint may stack them as [experts, inputs, outputs]
    normalize_top_k: bool = True
    sigmoid_routing: SigmoidRouting | None = None
    swiglu_limit: float | None = None  # of gpt-oss's clamped experts
    shared_ffn: int = 0  # of the expert that every token passes
    shared_gate: bool = False
    normed_branches: bool = False  # the router, the routed experts and the shared one have their own norms
    vision: Vision | None = None
    mtp: MtpLayer | None = field(default=None, compare=False)
    quantised: str | None = field(default=None, compare=False)  # how the checkpoint is stored
    untrained: tuple[str, ...] = field(default=(), compare=False)  # prefixes of tensors that an export copies
    # What config.json implies, but SGLang or transformers must be told. Engines and exports get these fields.
    implied_fields: dict[str, Any] = field(default_factory=dict, compare=False)
    quirks: Quirks = field(default_factory=Quirks, compare=False)

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @cached_property
    def whole_layers(self) -> float:
        """The layers, of which one that has only a mixer or only an MLP counts half."""
        return sum(1 if spec.mixer and spec.mlp else 0.5 for spec in self.layer_specs)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share + 1e-6)

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def deepstack_layers(self) -> int:
        return self.vision.deepstack_layers if self.vision else 0

    @property
    def query_scale(self) -> float:
        """The factor on queries that gives `attention_scale` in a kernel that scales by the head's size."""
        return self.attention_scale * self.head_dim**0.5 if self.attention_scale else 1.0

    def in_layer(self, spec: LayerSpec) -> "Architecture":
        """Return the model with the heads and the RoPE of that kind of layer."""
        return self.in_windowed_layers if spec.window else self

    @property
    def in_windowed_layers(self) -> "Architecture":
        """The model with the heads and the RoPE of its layers that have a window."""
        if not self.windowed:
            return self
        return replace(self, **vars(self.windowed), rope_scaling={}, keys_are_values=False, windowed=None)

    @property
    def attention_kinds(self) -> list[tuple["Architecture", int]]:
        """For each shape of attention, the model as those layers see it, and their number."""
        if not self.windowed:
            return [(self, self.attention_layers)]
        return [(self.in_layer(spec), count) for spec, count in self.layer_counts.items()]

    @cached_property
    def sliding_window(self) -> int | None:
        """The shortest window of any layer, or None if no layer has one."""
        return min((spec.window for spec in self.layer_specs if spec.window), default=None)

    @property
    def longest_context(self) -> int:
        """The most tokens that the model takes. YaRN and linear scaling stretch it by their factor."""
        if self.rope_scaling.get("rope_type") not in ("yarn", "linear"):
            return self.max_positions
        if self.windowed:  # only the full layers are scaled, and max_positions already includes that
            return self.max_positions
        original = self.rope_scaling.get("original_max_position_embeddings", self.max_positions)
        return max(self.max_positions, int(original * self.rope_scaling["factor"]))

    @cached_property
    def layer_counts(self) -> Counter[LayerSpec]:
        """How many layers there are of each kind."""
        return Counter(self.layer_specs)

    @cached_property
    def expert_layers(self) -> int:
        return sum(spec.mlp == "experts" for spec in self.layer_specs)

    @cached_property
    def dense_layers(self) -> int:
        return sum(spec.mlp == "dense" for spec in self.layer_specs)

    @cached_property
    def attention_layers(self) -> int:
        return sum(spec.mixer in ("attention", "latent") for spec in self.layer_specs)

    @cached_property
    def recurrent_layers(self) -> int:
        return sum(spec.mixer in ("delta_net", "mamba") for spec in self.layer_specs)

    @property
    def recurrent(self) -> Recurrent | None:
        return self.delta_net or self.mamba

    @property
    def mlp_matrices(self) -> int:
        return 2 if self.ungated_mlps else 3

    @property
    def expert_hidden(self) -> int:
        """The width of a routed expert's input and output."""
        return self.expert_latent or self.hidden

    @property
    def active_expert_parameters(self) -> int:
        """The parameters of the routed experts that one token passes, over all layers."""
        return self.expert_layers * self.mlp_matrices * self.expert_hidden * self.active_ffn

    @property
    def expert_parameters(self) -> int:
        return self.expert_layers * self.experts * self.mlp_matrices * self.expert_hidden * self.expert_ffn

    @cached_property
    def parameters(self) -> int:
        """The number of parameters, without norms, biases, convolutions and what is not trained."""
        gates = self.experts + 1 if self.shared_gate else self.experts
        routers = self.expert_layers * self.hidden * gates
        return self._dense_parameters + routers + self.expert_parameters + self.embeddings

    @cached_property
    def mtp_model(self) -> "Architecture":
        """A model with only the decoder layer of the multi-token prediction layer, and no embeddings."""
        assert self.mtp
        return replace(self, layer_specs=(self.mtp.spec,), vocab=0, mtp=None)

    @property
    def embeddings(self) -> int:
        """The number of parameters in the embedding and the output layer."""
        return self.vocab * self.hidden * (1 if self.tied else 2)

    @property
    def active_ffn(self) -> int:
        """The feed-forward units that a token passes in one layer, without a shared expert's."""
        return self.experts_per_token * self.expert_ffn if self.experts else self.ffn

    @cached_property
    def attention_width(self) -> int:
        """The multiplications for one pair of a query and a key, over all heads and layers."""
        kinds = self.attention_kinds
        return sum(count * self.heads * (kind.head_dim + kind.value_dim) for kind, count in kinds)

    @cached_property
    def windowed_attention_width(self) -> int:
        """The part of `attention_width` that is in layers with a window."""
        kind = self.in_windowed_layers
        layers = sum(count for spec, count in self.layer_counts.items() if spec.window)
        return layers * self.heads * (kind.head_dim + kind.value_dim)

    def forward_flops(self, tokens: int, attended: int, loss_tokens: int, past_window: int = 0) -> int:
        """Return the FLOPs of a forward pass, without routers, convolutions and elementwise work.

        `attended` counts the pairs of a query and a key, and `past_window` those of them that a layer with
        a window does not see.
        """
        linear = self._dense_parameters + self.active_expert_parameters
        if self.recurrent:
            linear += self.recurrent_layers * self.recurrent.state_products
        attention = self.attention_width * attended - self.windowed_attention_width * past_window
        return 2 * (linear * tokens + attention + self.hidden * self.vocab * loss_tokens)

    def mtp_end_flops(self, tokens: float, loss_tokens: float) -> int:
        """Return the FLOPs of training the multi-token prediction layer, outside `mtp_model`.

        Before it, a projection joins a state and an embedding. After it comes the policy's output layer,
        whose weight gets no gradient from this loss.
        """
        projection = 2 * self.hidden * self.hidden * tokens
        output_layer = self.hidden * self.vocab * loss_tokens
        return round(2 * (3 * projection + 2 * output_layer))

    def differences(self, other: "Architecture") -> Iterator[tuple[str, Any, Any]]:
        """Yield the name of each field that differs, with our value and the other's.

        A longer context alone does not make another model.
        """
        compared = [spec.name for spec in fields(self) if spec.compare and spec.name != "max_positions"]
        for name in ("family", "layers", "sliding_window", *compared):
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours != theirs:
                yield name, ours, theirs

    @cached_property
    def _dense_parameters(self) -> int:
        """The number of parameters in all layers, without routers and routed experts."""
        mixers = sum(count * kind._attention_parameters for kind, count in self.attention_kinds)
        if net := self.recurrent:
            mixers += self.recurrent_layers * self.hidden * (sum(net.sizes) + net.values)
        units = self.dense_layers * self.ffn + self.expert_layers * self.shared_ffn
        latents = 2 * self.expert_layers * self.expert_latent
        return mixers + self.hidden * (self.mlp_matrices * units + latents)

    @property
    def _attention_parameters(self) -> int:
        """The number of parameters in one layer's attention."""
        queries = self.heads * self.head_dim
        output = self.heads * self.value_dim
        latent = self.latent
        if latent is None:
            keys = self.kv_heads * self.head_dim
            gates = queries if self.output_gate else 0
            values = 0 if self.keys_are_values else keys
            return self.hidden * (queries + gates + keys + values + output)
        query = latent.query_rank * (self.hidden + queries) if latent.query_rank else self.hidden * queries
        compression = self.hidden * (latent.kv_rank + self.rotary_dim)
        expansion = latent.kv_rank * (queries - self.heads * self.rotary_dim + output)
        return query + compression + expansion + self.hidden * output


def overlaid(config: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a config.json with others laid over them, inside text_config too."""
    joined = config | above
    if "text_config" in config and "text_config" in above:
        joined["text_config"] = config["text_config"] | above["text_config"]
    return joined
