"""Holds the multi-token prediction (MTP) layer, with which an engine drafts."""

import torch
from megatron.core.optimizer.optimizer import MTP_GRAD_NORM_GROUP
from megatron.core.transformer import TransformerLayer
from torch import Tensor

from slimerl.config.model_parts import MtpLayer
from slimerl_megatron.layers.linear import RMSNorm, WholeLinear
from slimerl_megatron.layers.tree_attention import TreeParams


class MultiTokenPredictor(torch.nn.Module):
    """Joins a token's embedding with the policy's state before that token, and runs one decoder layer."""

    def __init__(self, layer: MtpLayer, block: TransformerLayer) -> None:
        super().__init__()
        config = block.config
        hidden = config.hidden_size
        self.hidden_first = layer.hidden_first
        self.embedding_norm = RMSNorm(config, hidden, config.layernorm_epsilon)
        self.hidden_norm = RMSNorm(config, hidden, config.layernorm_epsilon)
        self.projection = WholeLinear(2 * hidden, hidden, config)
        self.block = block
        self.final_norm = RMSNorm(config, hidden, config.layernorm_epsilon)
        for parameter in self.parameters():  # Megatron clips these by their own norm, and the rest by theirs
            parameter.grad_norm_group = MTP_GRAD_NORM_GROUP  # type: ignore[attr-defined]

    def forward(self, embedded: Tensor, states: Tensor, tree: TreeParams) -> Tensor:
        """Return the states that predict each token's successor. All tensors are [tokens, 1, hidden]."""
        parts = [self.embedding_norm(embedded), self.hidden_norm(states)]
        if self.hidden_first:
            parts.reverse()
        joined = self.projection(torch.cat(parts, -1))
        output, _ = self.block(joined, attention_mask=None, packed_seq_params=tree)
        return self.final_norm(output)
