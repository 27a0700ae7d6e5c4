"""Times one micro-batch on the slowest stage of the trainer's pipeline."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from slimerl.config.architecture import Architecture
from slimerl.plan.cost.machine import FP8_GAIN, Machine
from slimerl.plan.memory import BF16, FP32, parameters_on_a_rank
from slimerl.plan.model_split import stage_layers
from slimerl.plan.plan import TrainerPlan

# Norms, RoPE, SwiGLU and the loss are bound by the memory's bandwidth. These count how often one layer
# moves a token's hidden vector in a forward pass. A backward pass takes twice as long.
LAYER_MOVES = 52  # fitted
DELTA_NET_MOVES = 60  # assumed: more, in a delta net or in Mamba-2
ROUTED_MOVES = 5  # assumed: more, for each expert that the token is sent to

FLEX_SLOWDOWN = 1.34  # measured, against cuDNN's attention
GROUPED_SHARE = 0.8  # assumed: the speed of the experts' grouped products, against that of one product
UNEVEN_EXPERTS = 0.05  # assumed: the busiest rank's further share of tokens, for each doubling of EP
# Assumed: each doubling of TP, PP or CP adds this much, for smaller products and ranks that wait.
SPLIT_LOSS = 0.03
LAUNCH_SECONDS = 0.6e-3  # assumed: the host's time for a layer's forward pass, and twice that with experts


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """The size of a micro-batch, over all of its TP and CP ranks."""

    tokens: float
    keys: float  # that a token attends to, on average
    loss_share: float  # of the tokens, which get logits


@dataclass(frozen=True, kw_only=True)
class PassCost:
    """Times a micro-batch. No traffic overlaps the arithmetic."""

    model: Architecture
    trainer: TrainerPlan
    machine: Machine

    def seconds(self, batch: MicroBatch, backward: bool) -> float:
        """Time the forward pass, and with `backward` also the backward pass and what it recomputes."""
        model = self.model
        stages = stage_layers(self.trainer.parallel, model.layers)
        again = self._recomputed_share(max(stages)) if backward else 0
        layer = self._layer_seconds(batch, backward, again)
        logits = self._on_a_rank(batch) * batch.loss_share * 2 * model.hidden * model.vocab
        last_stage = stages[-1] * layer + self._product_passes(backward) * logits / self.machine.products
        if backward and self.trainer.mtp:
            last_stage += self._mtp_seconds(batch)
        slowest = max(max(stages) * layer, last_stage)
        return slowest + self._weight_seconds(backward, again) + (1 + backward) * self._stage_seconds(batch)

    def _product_passes(self, backward: bool) -> int:
        """A backward pass has two products for each of the forward pass, but frozen weights need only one."""
        if not backward:
            return 1
        return 2 if self.trainer.lora else 3

    def _layer_seconds(self, batch: MicroBatch, backward: bool, again: float) -> float:
        """Time the model's mean layer. `again` is the share of the layers that are recomputed."""
        model = self.model
        kernel_passes = 1 + 2 * backward + again
        traffic_passes = 1 + backward + again

        on_the_gpu = (self._product_passes(backward) + again) * self._product_seconds(batch)
        on_the_gpu += kernel_passes * (self._attention_seconds(batch) + self._move_seconds(batch))
        on_the_gpu += traffic_passes * self._traffic_seconds(batch)
        on_the_gpu *= self._split_loss
        launches = kernel_passes * LAUNCH_SECONDS * (model.whole_layers + model.expert_layers)
        return max(on_the_gpu, launches) / model.layers

    def _mtp_seconds(self, batch: MicroBatch) -> float:
        """Time the training of the multi-token prediction layer, which is never recomputed."""
        layer = replace(self, model=self.model.mtp_model)._layer_seconds(batch, backward=True, again=0)
        tokens = self._on_a_rank(batch)
        return layer + self.model.mtp_end_flops(tokens, tokens * batch.loss_share) / self.machine.products

    def _on_a_rank(self, batch: MicroBatch) -> float:
        """Return one rank's part of the micro-batch's work, in tokens."""
        parallel = self.trainer.parallel
        return batch.tokens / (parallel.tensor_model_parallel_size * parallel.context_parallel_size)

    def _recomputed_share(self, layers: int) -> float:
        parallel = self.trainer.parallel
        if parallel.recompute_granularity != "full":
            return 0
        if parallel.recompute_method == "uniform":
            return 1
        return min(parallel.recompute_num_layers / layers, 1)

    def _product_seconds(self, batch: MicroBatch) -> float:
        model = self.model
        routed = 2 * model.active_expert_parameters
        dense = model.forward_flops(tokens=1, attended=0, loss_tokens=0) - routed
        flops = dense / (FP8_GAIN if self.trainer.fp8 else 1) + routed * self._unevenness / GROUPED_SHARE
        return self._on_a_rank(batch) * flops / self.machine.products

    def _attention_seconds(self, batch: MicroBatch) -> float:
        model = self.model
        flops = 2 * model.attention_width * batch.keys
        if window := model.sliding_window:
            flops -= 2 * model.windowed_attention_width * max(batch.keys - window, 0)
        slowdown = 1 if self.trainer.cudnn_attention else FLEX_SLOWDOWN
        return self._on_a_rank(batch) * flops * slowdown / self.machine.attention

    def _move_seconds(self, batch: MicroBatch) -> float:
        model = self.model
        moves = model.whole_layers * LAYER_MOVES + model.recurrent_layers * DELTA_NET_MOVES
        moves += model.expert_layers * model.experts_per_token * ROUTED_MOVES
        return self._on_a_rank(batch) * moves * model.hidden * BF16 / self.machine.bandwidth

    def _weight_seconds(self, backward: bool, again: float) -> float:
        """Time what every micro-batch pays, however small: reading the weights, and adding to gradients."""
        moved = BF16 * (1 + backward + again)
        if backward and not self.trainer.lora:
            moved += 2 * FP32
        return moved * parameters_on_a_rank(self.model, self.trainer) / self.machine.bandwidth

    def _traffic_seconds(self, batch: MicroBatch) -> float:
        return self._tensor_seconds(batch) + self._context_seconds(batch) + self._expert_seconds(batch)

    def _tensor_seconds(self, batch: MicroBatch) -> float:
        """Time TP's gather before each mixer and each MLP without experts, and its scatter after."""
        model = self.model
        parallel = self.trainer.parallel
        size = batch.tokens / parallel.context_parallel_size * model.hidden * BF16
        parts = model.attention_layers + model.recurrent_layers + model.dense_layers
        if model.shared_ffn:
            parts += model.expert_layers
        return 2 * parts * self.machine.gather_seconds(size, parallel.tensor_model_parallel_size)

    def _context_seconds(self, batch: MicroBatch) -> float:
        """Time CP's gather of keys and values, and a recurrent layer's swap of tokens for heads."""
        model = self.model
        tensor = self.trainer.parallel.tensor_model_parallel_size
        context = self.trainer.parallel.context_parallel_size
        values = 0.0
        for kind, count in model.attention_kinds:
            values += count * kind.kv_heads * (kind.head_dim + kind.value_dim) / tensor
        if model.latent:
            values = model.attention_layers * (model.latent.kv_rank + model.rotary_dim)
        if net := model.recurrent:
            values += model.recurrent_layers * sum(net.sizes) / (tensor * context)
        return self.machine.gather_seconds(batch.tokens * values * BF16, context, stride=tensor)

    def _expert_seconds(self, batch: MicroBatch) -> float:
        """Time the way of each token to its experts, and back."""
        model = self.model
        parallel = self.trainer.parallel
        ranks = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
        if ranks == 1:
            return 0
        machine = self.machine
        copies = model.experts_per_token * parallel.expert_tensor_parallel_size
        nodes = math.ceil(ranks / machine.node_size)
        leaving = copies * (nodes - 1) / nodes
        if self.trainer.deep_ep:  # one copy for each other node that has any of the token's experts
            leaving = (nodes - 1) * (1 - (1 - 1 / nodes) ** copies)
        per_byte = max(copies * (ranks - 1) / ranks / machine.within_node, leaving / machine.between_nodes)
        size = self._on_a_rank(batch) * self._unevenness * model.expert_hidden * BF16
        return 2 * model.expert_layers * size * per_byte

    def _stage_seconds(self, batch: MicroBatch) -> float:
        """Time the way of the activations to the next stage."""
        if self.trainer.parallel.pipeline_model_parallel_size == 1:
            return 0
        machine = self.machine
        link = machine.between_nodes if len(self.trainer.slots) > machine.node_size else machine.within_node
        return self._on_a_rank(batch) * self.model.hidden * BF16 / link

    @cached_property
    def _split_loss(self) -> float:
        ranks_per_copy = len(self.trainer.slots) // self.trainer.data_parallel
        return 1 + SPLIT_LOSS * math.log2(ranks_per_copy)

    @cached_property
    def _unevenness(self) -> float:
        return 1 + UNEVEN_EXPERTS * math.log2(self.trainer.parallel.expert_model_parallel_size)
