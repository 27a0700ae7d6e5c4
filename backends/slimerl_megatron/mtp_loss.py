"""Trains the multi-token prediction layer on a prefix tree, beside the policy's loss.

A node takes its own token, and its parent's final state and position. It then predicts the same loss tokens
as it does in the policy. The state, the embedding and the head are constants, so only the layer learns.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slimerl.types.objective import Sums
from slimerl_megatron.device import upload
from slimerl_megatron.loading import Model
from slimerl_megatron.log_probs import Head, TokenGradients
from slimerl_megatron.objectives import all_tokens, head_weight
from slimerl_megatron.packed import PackedBatch


def embedding_on_the_last_stage(network: Any) -> Tensor | None:
    """On the last stage, return this TP rank's rows of the embedding. Every stage must call this.

    Unless the model is tied, the first stage sends them. The copy is valid until the next optimizer step.
    """
    if network.pre_process:
        table = network.embedding.word_embeddings.weight.detach()
    elif network.post_process:
        table = head_weight(network).detach()
    else:
        return None
    if network.pre_process != network.post_process and not network.share_embeddings_and_output_weights:
        if network.post_process:
            table = torch.empty_like(table)
        dist.broadcast(table, group_src=0, group=parallel_state.get_embedding_group())
    return table if network.post_process else None


@dataclass(frozen=True, kw_only=True)
class MtpLoss:
    """The layer's loss in one optimizer step, on a rank of the last stage."""

    model: Model
    embedding: Tensor  # [this rank's ids, hidden]
    scale: float
    chunk_size: int

    def accumulate(self, hidden: Tensor, batch: PackedBatch) -> Sums:
        """Add a micro-batch's gradient to the layer's, and return its cross-entropy.

        The backward pass runs at once, so that the layer's activations are gone before the policy's loss.
        """
        network = self.model.network
        with torch.no_grad():
            embedded = self._embeddings(batch)
            states = _parents_states(all_tokens(hidden, network), batch)
        output = network.mtp_layer(embedded, states, batch.params_without_roots())
        output = all_tokens(output, network)

        # A sample's second token has no state before its predecessor, so the layer never predicts it.
        by_token = np.repeat([sequence.weight for sequence in batch.sequences], batch.lengths)
        by_token[batch.tree.positions[batch.nodes] == 0] = 0
        weights = upload(by_token.astype(np.float32), batch.device)
        of_log_probs = -self.scale * weights[batch.mine]

        def gradients(chunk: slice, log_probs: Tensor, entropy: Tensor) -> TokenGradients:
            return TokenGradients(log_probs=of_log_probs[chunk], entropy=torch.zeros_like(entropy))

        head = Head(
            weight=head_weight(network).detach(),
            vocab=self.model.architecture.vocab,
            temperature=1.0,
            chunk_size=self.chunk_size,
        )
        scored = head(output, batch.rows, batch.labels, gradients)
        assert scored.grad_hidden is not None
        output.backward(scored.grad_hidden.to(output.dtype))
        return {"mtp_loss": -(weights * batch.of_all_ranks(scored.log_probs)).sum()}

    def _embeddings(self, batch: PackedBatch) -> Tensor:
        """Return the embeddings of the nodes that this rank holds between the layers."""
        layer = self.model.architecture.mtp
        assert layer
        group = parallel_state.get_tensor_model_parallel_group()
        rows = batch.split.mine(batch.tree.tokens) - group.rank() * len(self.embedding)
        is_here = (rows >= 0) & (rows < len(self.embedding))
        if layer.blanks_first_embedding:
            is_here &= batch.split.mine(batch.tree.positions) != 1
        embedded = self.embedding[upload(rows * is_here, batch.device)]
        embedded *= upload(is_here, batch.device)[:, None]
        if group.size() > 1:
            dist.all_reduce(embedded, group=group)
        return _between_layers(embedded, batch)


def _parents_states(hidden: Tensor, batch: PackedBatch) -> Tensor:
    """Return the parent's state for each node that this rank holds between the layers.

    `hidden` has the states of this CP rank's nodes. A root gets its own state, which nothing then reads.
    """
    split = batch.split
    tree = batch.tree
    nodes = np.arange(len(tree.tokens))
    parents = tree.ancestors_at(nodes, depths=np.maximum(tree.positions - 1, 0))
    holders, rows = split.locate(parents)
    states = hidden[upload(split.mine(rows), batch.device)]

    # Only the few nodes after a cut or a fork have their parent on another CP rank.
    own_holders, own_rows = split.locate(nodes)
    apart = np.flatnonzero(holders != own_holders)
    if len(apart):
        passed = hidden[upload(rows[apart], batch.device)]
        passed *= upload(holders[apart] == split.rank, batch.device)[:, None]
        dist.all_reduce(passed, group=parallel_state.get_context_parallel_group())
        mine = np.flatnonzero(own_holders[apart] == split.rank)
        states[upload(own_rows[apart[mine]], batch.device)] = passed[upload(mine, batch.device)]
    return _between_layers(states, batch)


def _between_layers(by_node: Tensor, batch: PackedBatch) -> Tensor:
    """Turn [this CP rank's nodes, hidden] into the [tokens, 1, hidden] that a layer takes on this rank."""
    if batch.parallel.sequence_parallel:
        group = parallel_state.get_tensor_model_parallel_group()
        by_node = by_node.chunk(group.size())[group.rank()]
    return by_node[:, None].clone()
