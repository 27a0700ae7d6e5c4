"""A rank's experts as two grouped matrix products, the shared expert, a router, and routing replay."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplayAction
from torch import Tensor
from torch.nn.functional import silu

from slimerl.config.architecture import SigmoidRouting
from slimerl_megatron.device import fused, grouped_product
from slimerl_megatron.layers.linear import (
    ColumnLinear,
    RowLinear,
    build_linear,
    split_parameter,
    whole_parameter,
)


class GroupedExperts(torch.nn.Module):
    def __init__(self, count: int, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.linear_fc1 = _stacked((count, 2 * width, config.hidden_size), 1, config)
        self.linear_fc2 = _stacked((count, config.hidden_size, width), 2, config)

    def forward(self, tokens: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        active = _weighted_swiglu(grouped_product(tokens, self.linear_fc1.weight, counts), probs)
        return grouped_product(active, self.linear_fc2.weight, counts), None


class ClampedExperts(GroupedExperts):
    """gpt-oss's, which have biases."""

    def __init__(self, count: int, config: TransformerConfig, limit: float, **unused: Any) -> None:
        super().__init__(count, config)
        self.limit = limit

    def forward(self, tokens: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        experts = torch.repeat_interleave(
            counts.to(tokens.device, non_blocking=True), output_size=len(tokens)
        )
        # In fp32, since the backward pass adds up a row for each token.
        first, second = self.linear_fc1.bias.float(), self.linear_fc2.bias.float()
        mixed = grouped_product(tokens, self.linear_fc1.weight, counts)
        active = _clamped_swiglu(mixed, experts, probs, biases=first, limit=self.limit)
        output = grouped_product(active, self.linear_fc2.weight, counts)
        return _add_bias(output, experts, probs, biases=second), None


@fused
def _weighted_swiglu(x: Tensor, probs: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (silu(gate) * up * probs[:, None]).to(x.dtype)


@fused
def _clamped_swiglu(x: Tensor, experts: Tensor, probs: Tensor, *, biases: Tensor, limit: float) -> Tensor:
    gate, up = (x[:, i::2] + biases[:, i::2].index_select(0, experts) for i in (0, 1))
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ((up + 1) * gate * (1.702 * gate).sigmoid() * probs[:, None]).to(x.dtype)


@fused
def _add_bias(x: Tensor, experts: Tensor, probs: Tensor, *, biases: Tensor) -> Tensor:
    """Each row finds its expert's in the kernel, so that no copy for each token is stored."""
    return (x + biases.index_select(0, experts) * probs[:, None]).to(x.dtype)


def _stacked(shape: tuple[int, int, int], split_axis: int, config: TransformerConfig) -> Any:
    holder: Any = torch.nn.Module()
    holder.weight = split_parameter(shape, config, split_axis)
    if config.add_bias_linear:
        holder.bias = split_parameter(shape[:2], config, 1)
    for each in holder.parameters():
        each.allreduce = False  # Megatron's mark for "reduce over the expert groups"
    return holder


class SharedExpert(torch.nn.Module):
    def __init__(self, config: TransformerConfig, gate: bool, **unused: Any) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.moe_shared_expert_intermediate_size
        self.linear_fc1 = build_linear(ColumnLinear, hidden, 2 * width, config)
        self.linear_fc2 = build_linear(RowLinear, width, hidden, config)
        self.gate_weight = whole_parameter((1, hidden), config) if gate else None

    def forward(self, x: Tensor) -> Tensor:
        output, _ = self.linear_fc2(self.linear_fc1(x)[0], swiglu=True)
        return output if self.gate_weight is None else output * (x @ self.gate_weight.T).sigmoid()


class SigmoidRouter(TopKRouter):
    """Megatron's own would move the bias, and scores a group by another number of experts than two."""

    def __init__(self, settings: SigmoidRouting, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        del self.expert_bias
        bias = torch.zeros(self.num_experts, dtype=torch.float32, device=torch.cuda.current_device())
        self.register_buffer("expert_bias", bias)

    def routing(self, logits: Tensor, **unused: Any) -> tuple[Tensor, Tensor]:
        scores = logits.view(-1, self.num_experts).sigmoid()
        biased, replay = scores.detach() + self.expert_bias, self.router_replay
        _, chosen = (
            replay.get_replay_topk(biased, self.topk, None, None, self._best)
            if replay
            else self._best(biased, self.topk)
        )
        taken = torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen.long(), True)
        weights = scores * taken
        return weights * (self.settings.scale / (weights.sum(-1, keepdim=True) + 1e-20)), taken

    def _best(self, biased: Tensor, count: int, **unused: Any) -> tuple[Tensor, Tensor]:
        groups = biased.unflatten(1, (self.settings.groups, -1))
        best = groups.topk(2).values.sum(-1).topk(self.settings.chosen_groups).indices
        left_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best, False)
        return groups.masked_fill(left_out[..., None], -torch.inf).flatten(1).topk(count)


def replay_routes(layer: Any) -> None:
    """Makes a layer follow the routes that its micro-batch carries, or record them there. The routes travel
    with the micro-batch, so pipelining and recompute cannot mix them up."""
    replay, index = layer.mlp.router.router_replay, layer.layer_number - 1

    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        replay.target_topk_idx = kwargs["packed_seq_params"].routes.get(index)
        action = "RECORD" if replay.target_topk_idx is None else "REPLAY_FORWARD"
        replay.set_router_replay_action(RouterReplayAction[action])

    def after(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        kwargs["packed_seq_params"].routes.setdefault(index, replay.get_recorded_indices())

    layer.register_forward_pre_hook(before, with_kwargs=True)
    layer.register_forward_hook(after, with_kwargs=True)
