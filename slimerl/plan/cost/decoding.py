"""Times one forward pass of an engine: a step of decoding, or the prefill of prompts."""

from dataclasses import dataclass
from functools import cached_property

from slimerl.config.architecture import Architecture
from slimerl.plan.cost.machine import FP8_GAIN, Machine, busiest
from slimerl.plan.engine_memory import cached_values, weights_of_every_token
from slimerl.plan.engine_split import EngineSplit
from slimerl.plan.memory import BF16, FP8, FP32

LAYER_SECONDS = 41e-6  # fitted: a layer's small kernels under a CUDA graph, and the gaps between them
HOST_SECONDS = 1.6e-3  # measured: the host launches a step and reads its result while the GPU runs another
ROUTING_SECONDS = 30e-6  # assumed: the further kernels of a layer with experts
DELTA_NET_SECONDS = 15e-6  # assumed: those of a delta net or of Mamba-2
NARROW_EXPERT = 64  # assumed: a rank's slice of an expert that has so many units runs at half speed
FP8_CACHE_GAIN = 1.8  # measured


@dataclass(frozen=True, kw_only=True)
class Load:
    """What the busiest DP rank of an engine decodes in one step. Without DP attention, that is everything."""

    requests: float
    engine_requests: float  # those of all DP ranks
    keys: float  # that one request attends to
    cached_keys: float  # that the step reads, for all requests


@dataclass(frozen=True, kw_only=True)
class EngineCost:
    """Times the passes of one engine. A pass reads its weights and then computes, so the two are summed."""

    model: Architecture
    split: EngineSplit
    machine: Machine
    fp8: bool
    fp8_cache: bool

    @property
    def token_bytes(self) -> int:
        """What a token takes in the cache of one rank."""
        return cached_values(self.model, self.split) * (FP8 if self.fp8_cache else BF16)

    @cached_property
    def state_bytes(self) -> int:
        """What a request's states take on one rank, over all delta nets or Mamba-2 layers."""
        net = self.model.recurrent
        if not net:
            return 0
        values = net.value_heads * net.key_dim * net.value_dim // self.split.attention_tensor
        return FP32 * values * self.model.recurrent_layers

    def decode_seconds(self, load: Load) -> float:
        """Time one step."""
        on_the_device = (
            self._fixed_seconds
            + self._product_seconds(load)
            + self._expert_seconds(load.engine_requests)
            + self._attention_seconds(load)
            + self._traffic_seconds(load.requests, load.engine_requests)
        )
        return max(on_the_device, HOST_SECONDS)

    def prefill_seconds(self, prompts: int, length: int) -> float:
        """Time the prefill of so many prompts, which are spread over the DP ranks."""
        model = self.model
        tokens = prompts * length
        products = model.forward_flops(tokens, 0, 0) / self._product_rate
        attention = model.forward_flops(0, tokens * length // 2, 0) / self.machine.attention
        return (products + attention) / self.split.ranks + self._traffic_seconds(
            tokens / self.split.data, tokens
        )

    @cached_property
    def _fixed_seconds(self) -> float:
        """The part of a step that does not grow with its requests."""
        model = self.model
        kernels = model.whole_layers * LAYER_SECONDS + model.expert_layers * ROUTING_SECONDS
        kernels += model.recurrent_layers * DELTA_NET_SECONDS
        return kernels + weights_of_every_token(model, self.split, self.fp8) / self.machine.bandwidth

    @property
    def _product_rate(self) -> float:
        return self.machine.products * (FP8_GAIN if self.fp8 else 1)

    @cached_property
    def _flops_a_token(self) -> int:
        return self.model.forward_flops(tokens=1, attended=0, loss_tokens=1)

    def _product_seconds(self, load: Load) -> float:
        # Every DP rank is padded to the busiest one.
        return load.requests * self._flops_a_token / self.split.attention_tensor / self._product_rate

    def _expert_seconds(self, requests: float) -> float:
        """Time the reading of the experts that a step's tokens chose, on the rank that has most of them."""
        model = self.model
        if not model.experts:
            return 0
        split = self.split
        held = model.experts / split.expert
        chosen = 1 - (1 - model.experts_per_token / model.experts) ** requests
        # The ranks' counts differ less as they near all of their experts.
        mean = held * chosen
        read = min(mean + (busiest(mean, split.expert) - mean) * (1 - chosen) ** 0.5, held)
        units = model.expert_ffn / split.expert_tensor + NARROW_EXPERT
        expert_bytes = model.mlp_matrices * model.expert_hidden * units * (FP8 if self.fp8 else BF16)
        return model.expert_layers * read * expert_bytes / self.machine.bandwidth

    def _attention_seconds(self, load: Load) -> float:
        model = self.model
        in_reach = self._share_in_reach(load.keys)
        key_bytes = cached_values(model, self.split) * BF16 / (FP8_CACHE_GAIN if self.fp8_cache else 1)
        reading = in_reach * load.cached_keys * key_bytes / self.machine.bandwidth

        width = model.attention_width
        if model.latent:  # the heads attend to the latents themselves
            width = model.attention_layers * model.heads * (2 * model.latent.kv_rank + model.rotary_dim)
        flops_a_key = 2 * width / self.split.attention_tensor
        arithmetic = in_reach * load.requests * load.keys * flops_a_key / self.machine.attention

        states = 2 * load.requests * self.state_bytes / self.machine.bandwidth  # read and written
        return max(reading, arithmetic) + states

    def _share_in_reach(self, keys: float) -> float:
        """Return the share of a request's keys that sliding windows leave, over all layers."""
        window = self.model.sliding_window
        if not window or keys <= window:
            return 1
        windowed = sum(bool(spec.window) for spec in self.model.layer_specs) / self.model.attention_layers
        return 1 - windowed * (1 - window / keys)

    def _traffic_seconds(self, tokens: float, engine_tokens: float) -> float:
        """Time the collectives of all layers. `tokens` are those of one DP rank."""
        split = self.split
        row = BF16 * self.model.hidden
        whole_engine = self.machine.all_reduce_seconds(engine_tokens * row, split.ranks)
        after_attention = self.machine.all_reduce_seconds(tokens * row, split.attention_tensor)
        # Under DP attention, the tokens of all DP ranks are also gathered before the MLP.
        exchanges = 2 if split.data > 1 else 1
        return self.model.whole_layers * (after_attention + exchanges * whole_engine)
