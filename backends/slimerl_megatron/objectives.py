"""What the last pipeline stage does with its hidden states: it scores tokens, or finds a loss's gradient."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from slimerl.algorithms.objective import value_objective
from slimerl.plan.plan import TrainerSetup
from slimerl.types.objective import NOT_FINITE, LogitsObjective, ScoredTokens, Sums, TokenObjective
from slimerl.types.trainer import Step
from slimerl_megatron.device import upload
from slimerl_megatron.log_probs import Head, TokenGradients, capped
from slimerl_megatron.packed import PackedBatch


@dataclass(frozen=True, kw_only=True)
class StageOutput:
    """What the last stage makes of one micro-batch."""

    loss: Tensor  # a scalar whose gradient is the loss's; its value has no meaning
    per_token: Tensor  # [loss tokens]: log-probs, or a critic's values
    sums: Sums = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LastStage:
    """Each public method takes the hidden states of one micro-batch, as [tokens, 1, hidden]."""

    setup: TrainerSetup
    network: Any
    vocab: int
    logit_cap: float | None
    temperature: float | None  # None for targets that we did not sample
    step: Step

    def log_probs(self, hidden: Tensor, batch: PackedBatch) -> StageOutput:
        """Score the loss tokens."""
        scored = self._head(batch)(all_tokens(hidden, self.network), batch.rows, batch.labels)
        return StageOutput(loss=hidden.new_zeros(()), per_token=batch.of_all_ranks(scored.log_probs))

    def policy_loss(self, hidden: Tensor, batch: PackedBatch) -> StageOutput:
        """Run the algorithm's objective."""
        hidden = all_tokens(hidden, self.network)
        objective = self.setup.hooks.objective
        if isinstance(objective, LogitsObjective):
            return self._loss_of_logits(objective, hidden, batch)
        if not batch.sequences:
            return StageOutput(loss=(0 * hidden).sum(), per_token=hidden.new_empty(0, dtype=torch.float32))
        assert self.setup.plan.trainer
        if self.setup.plan.trainer.whole_sequences:
            return self._loss_of_sequences(objective, hidden, batch)
        return self._loss_of_chunks(objective, hidden, batch)

    def values(self, hidden: Tensor, batch: PackedBatch) -> StageOutput:
        """Find the critic's values and, in a pass that trains, their loss."""
        # Every TP rank computes the same values, so their gradients must not be summed.
        hidden = all_tokens(hidden, self.network, sum_gradients=False)
        weight = self.network.output_layer.value_weight
        values = batch.of_all_ranks(hidden[batch.rows].float() @ weight.float())
        if not torch.is_grad_enabled():
            return StageOutput(loss=hidden.new_zeros(()), per_token=values)
        sums = value_objective(values, batch.loss_columns(), self.setup.config.algorithm)
        return StageOutput(loss=sums["loss"], per_token=values, sums=sums)

    def _loss_of_chunks(self, objective: TokenObjective, hidden: Tensor, batch: PackedBatch) -> StageOutput:
        """Compute the logits once. The objective runs on each chunk while that chunk's logits exist."""
        columns = batch.loss_columns()
        my_columns = columns.take(batch.mine)

        def gradients(chunk: slice, log_probs: Tensor, entropy: Tensor) -> TokenGradients:
            tokens = ScoredTokens(
                log_probs=log_probs, entropy=entropy, columns=my_columns.take(chunk), step=self.step
            )
            return _evaluate(objective, tokens).gradients

        scored = self._head(batch)(hidden, batch.rows, batch.labels, gradients)
        # One more call, on the tokens of all CP ranks, gives the metrics.
        tokens = ScoredTokens(
            log_probs=batch.of_all_ranks(scored.log_probs),
            entropy=batch.of_all_ranks(scored.entropy),
            columns=columns,
            step=self.step,
        )
        return _output(hidden, scored.grad_hidden, tokens, _evaluate(objective, tokens))

    def _loss_of_sequences(
        self, objective: TokenObjective, hidden: Tensor, batch: PackedBatch
    ) -> StageOutput:
        """Compute the logits twice: for the whole sequences that the objective gets, and for its gradient."""
        head = self._head(batch)
        scored = head(hidden, batch.rows, batch.labels)
        tokens = ScoredTokens(
            log_probs=batch.of_all_ranks(scored.log_probs),
            entropy=batch.of_all_ranks(scored.entropy),
            columns=batch.loss_columns(),
            step=self.step,
            sequences=batch.sequences,
        )
        evaluation = _evaluate(objective, tokens)
        my_gradients = evaluation.gradients.take(batch.mine)

        def gradients(chunk: slice, log_probs: Tensor, entropy: Tensor) -> TokenGradients:
            return my_gradients.take(chunk)

        grad_hidden = head(hidden, batch.rows, batch.labels, gradients).grad_hidden
        return _output(hidden, grad_hidden, tokens, evaluation)

    def _loss_of_logits(self, objective: LogitsObjective, hidden: Tensor, batch: PackedBatch) -> StageOutput:
        """Compute the logits of every token on every rank, which no other objective pays for."""
        hidden = batch.split.gather(hidden, sum_gradients=False)
        # Each CP rank finds the whole gradient of the weight, and the ranks' gradients will be summed.
        weight = _scale_gradient(self._head(batch).weight, 1 / batch.split.ranks)
        padded_logits = mappings.gather_from_tensor_model_parallel_region(hidden @ weight.T)
        logits = capped(padded_logits[:, : self.vocab], self.logit_cap)
        if not batch.sequences:
            return StageOutput(loss=0 * logits.sum(), per_token=logits.new_empty(0))

        sums = objective.compute(self.step, batch.sequences, logits[None])
        nodes = upload(batch.nodes, batch.device)
        labels = upload(batch.all_labels, batch.device)
        scaled = logits.detach()[nodes] / (self.temperature or 1)
        log_probs = scaled.log_softmax(-1).gather(1, labels[:, None])[:, 0]
        loss = sums["loss"] + 0 * logits[0, 0]  # the backward pass must run even if the loss is a constant
        return StageOutput(loss=loss, per_token=log_probs, sums=sums)

    def _head(self, batch: PackedBatch) -> Head:
        weight = head_weight(self.network)
        chunk_size = self.setup.config.batch.log_probs_chunk_size
        if not self.temperature:
            return Head(
                weight=weight, vocab=self.vocab, temperature=1.0, chunk_size=chunk_size, cap=self.logit_cap
            )
        return Head(
            weight=weight,
            vocab=self.vocab,
            temperature=batch.temperatures(self.temperature),
            chunk_size=chunk_size,
            cap=self.logit_cap,
            masks=batch.sampling_masks(),
        )


def head_weight(network: Any) -> Tensor:
    """Return this TP rank's rows of the output layer."""
    if network.share_embeddings_and_output_weights:
        return network.shared_embedding_or_output_weight()
    return network.output_layer.weight


def all_tokens(hidden: Tensor, network: Any, sum_gradients: bool = True) -> Tensor:
    """Return [tokens, hidden], the same on all TP ranks."""
    if network.config.sequence_parallel:
        hidden = mappings.gather_from_sequence_parallel_region(hidden, sum_gradients)
    elif sum_gradients:
        hidden = mappings.copy_to_tensor_model_parallel_region(hidden)
    return hidden[:, 0]


@dataclass(frozen=True)
class _Evaluation:
    """An objective's sums for some tokens, and the gradients of its loss."""

    sums: Sums
    gradients: TokenGradients


def _evaluate(objective: TokenObjective, tokens: ScoredTokens) -> _Evaluation:
    with torch.enable_grad():
        log_probs = tokens.log_probs.detach().clone().requires_grad_()
        entropy = tokens.entropy.detach().clone().requires_grad_()
        sums = objective.compute(replace(tokens, log_probs=log_probs, entropy=entropy))
        by_log_probs, by_entropy = torch.autograd.grad(
            sums["loss"], (log_probs, entropy), materialize_grads=True
        )
    return _Evaluation(sums, TokenGradients(log_probs=by_log_probs, entropy=by_entropy))


def _output(
    hidden: Tensor, grad_hidden: Tensor | None, tokens: ScoredTokens, evaluation: _Evaluation
) -> StageOutput:
    """Return the output of a micro-batch whose gradient by its hidden states is known."""
    assert grad_hidden is not None
    gradients = evaluation.gradients
    is_finite = (evaluation.sums["loss"] + gradients.log_probs.sum() + gradients.entropy.sum()).isfinite()
    # The driver checks this flag, so nothing waits for the GPU here.
    # If the log-probs are already not finite, the fault is the model's and not the objective's.
    not_finite = ~is_finite & tokens.log_probs.isfinite().all()
    return StageOutput(
        loss=(hidden * grad_hidden.to(hidden.dtype)).sum(),
        per_token=tokens.log_probs,
        sums=evaluation.sums | {NOT_FINITE: not_finite.float()},
    )


def _scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """Return the same values, through which only `factor` times the gradient flows back."""
    if factor == 1:
        return tensor
    return tensor.detach() + factor * (tensor - tensor.detach())
