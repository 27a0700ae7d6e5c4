"""Describes the parts of which an Architecture is made: its layers, mixers, router and vision tower."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LayerSpec:
    """What one decoder layer is made of. It may have only one of its two parts."""

    mixer: Literal["attention", "latent", "delta_net", "mamba"] | None = "attention"  # what mixes the tokens
    mlp: Literal["dense", "experts"] | None = "dense"
    window: int | None = None  # of sliding attention


# The layers of one part, by their letters in Megatron's and config.json's hybrid_override_pattern.
HYBRID_LAYERS = {
    "M": LayerSpec(mixer="mamba", mlp=None),
    "*": LayerSpec(mixer="attention", mlp=None),
    "-": LayerSpec(mixer=None, mlp="dense"),
    "E": LayerSpec(mixer=None, mlp="experts"),
}


@dataclass(frozen=True)
class Recurrent:
    """The sizes of a mixer that keeps a state of fixed size in place of keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # of its convolution

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def sizes(self) -> tuple[int, ...]:
        """The rows of each part of the input projection."""
        raise NotImplementedError

    @property
    def state_products(self) -> int:
        """The multiplications of the recurrence for one token."""
        raise NotImplementedError


@dataclass(frozen=True)
class DeltaNet(Recurrent):
    """The sizes of a gated delta net."""

    grouped: bool = False  # the input projection's rows lie by key head, and not by kind

    @property
    def sizes(self) -> tuple[int, ...]:
        """The input projection's rows: queries, keys, values, output gates, write strengths and decays."""
        return self.keys, self.keys, self.values, self.values, self.value_heads, self.value_heads

    @property
    def state_products(self) -> int:
        """The multiplications for a token: it reads the state by its key and its query, and writes it."""
        return 3 * self.value_heads * self.key_dim * self.value_dim


@dataclass(frozen=True)
class Mamba(Recurrent):
    """The sizes of Mamba-2. Its key heads are its groups, and a key is as wide as its state."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The input projection's rows: output gates, values (x), keys (B), queries (C) and time steps."""
        return self.values, self.values, self.keys, self.keys, self.value_heads

    @property
    def state_products(self) -> int:
        """The multiplications for a token: it reads the state by its query, and writes it."""
        return 2 * self.key_dim * self.values


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention. A key is `head_dim` wide, including its rotated part."""

    query_rank: int | None
    kv_rank: int
    value_dim: int


@dataclass(frozen=True)
class WindowedAttention:
    """The heads and the RoPE of the layers with a window, where they differ from the full layers'."""

    kv_heads: int
    head_dim: int
    rope_theta: float  # this RoPE is never scaled


@dataclass(frozen=True)
class SigmoidRouting:
    """DeepSeek's router. It picks groups of experts, then experts in them, by scores plus a frozen bias."""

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
    blocks: int
    width: int  # of a patch in the tower
    units: int  # of a block's MLP
    deepstack_layers: int = 0  # the first layers, to each of whose outputs the tower adds another feature


@dataclass(frozen=True, kw_only=True)
class MtpLayer:
    """A checkpoint's multi-token prediction layer.

    It norms a token's embedding and the model's final state before that token, joins the two and projects
    them. One decoder layer, a norm and the model's head then predict the next token.
    """

    spec: LayerSpec  # of its decoder layer
    count: int = 1  # of such layers in the checkpoint
    prefix: str  # of its tensors' names; the names below follow it
    block: str = ""  # the start of the decoder layer's names
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    # A release may store the model's embedding and head a second time, under these names.
    embedding_copy: str | None = None
    head_copy: str | None = None
    hidden_first: bool = False  # the state is joined before the embedding
    blanks_first_embedding: bool = False  # the engine's draft embeds the first token that it gets as zeros
