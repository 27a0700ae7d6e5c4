"""Runs a layer's routed experts at a smaller width. Megatron's own version needs Transformer Engine."""

from typing import Any

from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from slimerl_megatron.layers.linear import WholeLinear


class LatentMoELayer(MoELayer):
    """Projects tokens down before they are sent to their experts, and the sum of the results up again.

    The router and the shared expert get the tokens at their full width.
    """

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fc1_latent_proj = WholeLinear(self.config.hidden_size, width, self.config)
        self.fc2_latent_proj = WholeLinear(width, self.config.hidden_size, self.config)

    def preprocess(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().preprocess(self.fc1_latent_proj(hidden_states), *args, **kwargs)

    def postprocess(self, output: Tensor, shared_expert_output: Tensor) -> Tensor:
        return self.fc2_latent_proj(super().postprocess(output, None)) + shared_expert_output
