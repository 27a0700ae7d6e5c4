"""Holds a layer of experts whose router, routed experts and shared MLP each norm the residual stream."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor

from slimerl_megatron.device import fused
from slimerl_megatron.layers.experts import GroupedExperts, Router
from slimerl_megatron.layers.linear import (
    NormColumnLinear,
    RMSNorm,
    RowLinear,
    build_linear,
    rms_norm,
    whole_parameter,
)


class NormedBranches(MoELayer):
    """Takes the residual stream as it is. Each branch's output is normed, and so is their sum."""

    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(config, MoESubmodules(GroupedExperts, _SharedMLP, router=_ScaledRouter), **kwargs)
        self.routed_input_norm = _stream_norm(config)
        self.routed_output_norm = _stream_norm(config)
        self.post_norm = _stream_norm(config)

    def preprocess(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().preprocess(self.routed_input_norm(hidden_states), *args, **kwargs)

    def postprocess(self, output: Tensor, shared_expert_output: Tensor) -> Tensor:
        routed = self.routed_output_norm(super().postprocess(output, None))
        return self.post_norm(routed + shared_expert_output)


class _SharedMLP(torch.nn.Module):
    def __init__(self, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        width = config.moe_shared_expert_intermediate_size
        self.linear_fc1 = build_linear(NormColumnLinear, config.hidden_size, 2 * width, config)
        self.linear_fc2 = build_linear(RowLinear, width, config.hidden_size, config)
        self.post_norm = _stream_norm(config)

    def forward(self, x: Tensor) -> Tensor:
        gate_and_up, _ = self.linear_fc1(x)
        output, _ = self.linear_fc2(gate_and_up, swiglu=True)
        return self.post_norm(output)


class _ScaledRouter(Router):
    """Norms and scales its input, and multiplies the chosen experts' weights by a scale of each expert."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_scale = whole_parameter((self.config.hidden_size,), self.config)
        self.expert_scale = whole_parameter((self.num_experts,), self.config)

    def gating(self, x: Tensor) -> Tensor:
        return super().gating(_router_input(x, scale=self.input_scale, eps=self.config.layernorm_epsilon))

    def routing(self, logits: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        weights, taken = super().routing(logits, **kwargs)
        return weights * self.expert_scale, taken


@fused
def _router_input(x: Tensor, *, scale: Tensor, eps: float) -> Tensor:
    return rms_norm(x, scale.float() * x.shape[-1] ** -0.5, eps)


def _stream_norm(config: TransformerConfig) -> RMSNorm:
    return RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
