"""What the last pipeline stage does with its hidden states.

Each objective returns a scalar whose gradient is the loss's, a value for each loss token, and metric sums.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from slimerl.algorithms.losses import LOSSES, SEQUENCE_LEVEL, LossInputs, Terms, value_loss
from slimerl.plan.plan import TrainerSetup
from slimerl.types.trainer import Step
from slimerl_megatron.device import upload
from slimerl_megatron.log_probs import Head
from slimerl_megatron.packed import PackedBatch

type Sums = dict[str, Tensor]
type Outcome = tuple[Tensor, Tensor, Sums]


@dataclass(frozen=True)
class Objectives:
    setup: TrainerSetup
    network: Any
    vocab: int
    temperature: float | None  # None for targets that we did not sample
    step: Step

    def log_probs(self, hidden: Tensor, batch: PackedBatch) -> Outcome:
        log_probs, _, _ = self._head(batch)(self._all_tokens(hidden), batch.rows, batch.labels)
        return hidden.new_zeros(()), batch.of_all_ranks(log_probs), {}

    def policy(self, hidden: Tensor, batch: PackedBatch) -> Outcome:
        config, inputs, hidden = self.setup.config, batch.loss_inputs(), self._all_tokens(hidden)
        options, plugins, head = config.algorithm, config.plugins, self._head(batch)
        hooked = plugins.custom_tis_function_path or plugins.custom_pg_loss_reducer_function_path

        def loss(log_probs: Tensor, entropy: Tensor, inputs: LossInputs) -> Sums:
            if hooked and batch.sequences:
                return self.setup.hooks.policy_loss(self.step, batch.sequences, log_probs, entropy, inputs)
            return _weigh(LOSSES[options.loss_type](log_probs, entropy, inputs, options), inputs)

        if hooked or config.algorithm.advantage_estimator in SEQUENCE_LEVEL:
            # The loss needs whole sequences first, so the logits are computed twice.
            whole = map(batch.of_all_ranks, head(hidden, batch.rows, batch.labels)[:2])
            of_log_probs, of_entropy = (grad[batch.mine] for grad in _gradients(loss, inputs, *whole))

            def upstream(part: slice, log_probs: Tensor, entropy: Tensor) -> tuple[Tensor, Tensor]:
                return of_log_probs[part], of_entropy[part]
        else:
            mine = inputs.take(batch.mine)

            def upstream(part: slice, log_probs: Tensor, entropy: Tensor) -> tuple[Tensor, Tensor]:
                return _gradients(loss, mine.take(part), log_probs, entropy)

        log_probs, entropy, grad = head(hidden, batch.rows, batch.labels, upstream)
        assert grad is not None
        log_probs, entropy = batch.of_all_ranks(log_probs), batch.of_all_ranks(entropy)
        return (hidden * grad.to(hidden.dtype)).sum(), log_probs, loss(log_probs, entropy, inputs)

    def custom(self, hidden: Tensor, batch: PackedBatch) -> Outcome:
        """A custom loss gets full logits, so only this objective pays for them."""
        hidden = batch.split.gather(self._all_tokens(hidden), sum_gradients=False)
        weight = _gradient_share(
            self._head(batch).weight, 1 / batch.split.ranks
        )  # each CP rank has all logits
        logits = mappings.gather_from_tensor_model_parallel_region(hidden @ weight.T)[:, : self.vocab].float()
        if not batch.sequences:
            return 0 * logits.sum(), logits.new_empty(0), {}
        sums = self.setup.hooks.custom_loss(self.step, batch.sequences, logits[None])
        nodes, labels = upload(batch.nodes, batch.device), upload(batch.all_labels, batch.device)
        log_probs = (
            (logits.detach()[nodes] / (self.temperature or 1)).log_softmax(-1).gather(1, labels[:, None])
        )
        return sums["loss"] + 0 * logits[0, 0], log_probs[:, 0], sums

    def values(self, hidden: Tensor, batch: PackedBatch) -> Outcome:
        # Every TP rank computes the same values, so their gradients must not be summed.
        hidden = self._all_tokens(hidden, sum_gradients=False)
        weight = self.network.output_layer.value_weight
        values = batch.of_all_ranks(hidden[batch.rows].float() @ weight.float())
        if not torch.is_grad_enabled():
            return hidden.new_zeros(()), values, {}
        inputs = batch.loss_inputs()
        sums = _weigh(value_loss(values, inputs, self.setup.config.algorithm), inputs)
        return sums["loss"], values, sums

    def _head(self, batch: PackedBatch) -> Head:
        config, network = self.setup.config, self.network
        tied = network.share_embeddings_and_output_weights
        weight = network.shared_embedding_or_output_weight() if tied else network.output_layer.weight
        own = batch.temperatures(self.temperature) if self.temperature else None
        temperature = (self.temperature or 1.0) if own is None else own
        masks = batch.sampling_masks() if self.temperature else None
        return Head(weight, self.vocab, temperature, config.batch.log_probs_chunk_size, masks)

    def _all_tokens(self, hidden: Tensor, sum_gradients: bool = True) -> Tensor:
        """[tokens, hidden], the same on all TP ranks."""
        if self.network.config.sequence_parallel:
            return mappings.gather_from_sequence_parallel_region(hidden, sum_gradients)[:, 0]
        return (mappings.copy_to_tensor_model_parallel_region(hidden) if sum_gradients else hidden)[:, 0]


def _weigh(terms: Terms, inputs: LossInputs) -> Sums:
    return {name: term @ inputs.weights for name, term in terms.items()}


def _gradients(loss: Callable[..., Sums], inputs: LossInputs, *outputs: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        leaves = [output.detach().clone().requires_grad_() for output in outputs]
        first, second = torch.autograd.grad(loss(*leaves, inputs)["loss"], leaves, materialize_grads=True)
    return first, second


def _gradient_share(x: Tensor, share: float) -> Tensor:
    return x if share == 1 else x.detach() + share * (x - x.detach())
