"""Holds the parts of a layer of experts: routed and shared experts, a router, and routing replay."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplayAction
from torch import Tensor
from torch.nn.functional import silu

from slimerl.config.model_parts import SigmoidRouting
from slimerl_megatron.device import add_product, fused, grouped_product
from slimerl_megatron.layers import expert_kernels
from slimerl_megatron.layers.linear import (
    ColumnLinear,
    RowLinear,
    build_linear,
    split_parameter,
    swiglu_backward,
    tanh_gelu,
    whole_parameter,
)
from slimerl_megatron.layers.squared_relu import SquaredRelu


class GroupedExperts(torch.nn.Module):
    """A rank's experts, as two grouped matrix products."""

    def __init__(self, count: int, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.linear_fc1 = _stacked((count, 2 * width, config.hidden_size), split_axis=1, config=config)
        self.linear_fc2 = _stacked((count, config.hidden_size, width), split_axis=2, config=config)
        self.gelu = config.activation_func is tanh_gelu

    def forward(self, tokens: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """Apply the experts to tokens that are sorted by expert. `counts` is the tokens per expert."""
        ends = counts.to(tokens.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        gate_and_up = _GroupedLinear.apply(tokens, self.linear_fc1.weight, ends, None)
        return _GroupedLinear.apply(gate_and_up, self.linear_fc2.weight, ends, probs, self.gelu), None


class ClampedExperts(GroupedExperts):
    """Experts with biases, whose gate and up rows alternate and are clamped to a limit."""

    def __init__(self, count: int, config: TransformerConfig, limit: float, **unused: Any) -> None:
        super().__init__(count, config)
        self.limit = limit

    def forward(self, tokens: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        counts = counts.to(tokens.device, non_blocking=True)
        ends = counts.cumsum(0, dtype=torch.int32)
        experts = torch.repeat_interleave(counts, output_size=len(tokens))
        # The biases are cast to fp32, since their gradients are sums over many tokens.
        fc1_biases = self.linear_fc1.bias.float()
        fc2_biases = self.linear_fc2.bias.float()
        mixed = _GroupedLinear.apply(tokens, self.linear_fc1.weight, ends, None)
        active = _clamped_swiglu(mixed, experts, probs, biases=fc1_biases, limit=self.limit)
        output = _GroupedLinear.apply(active, self.linear_fc2.weight, ends, None)
        return _add_bias(output, experts, probs, biases=fc2_biases), None


class UngatedExperts(torch.nn.Module):
    """Experts that square a ReLU, and whose inputs and outputs are `hidden` wide."""

    def __init__(self, count: int, config: TransformerConfig, hidden: int, **unused: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.linear_fc1 = _stacked((count, width, hidden), split_axis=1, config=config)
        self.linear_fc2 = _stacked((count, hidden, width), split_axis=2, config=config)

    def forward(self, tokens: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        ends = counts.to(tokens.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        up = _GroupedLinear.apply(tokens, self.linear_fc1.weight, ends, None)
        return _GroupedLinear.apply(SquaredRelu.apply(up, probs), self.linear_fc2.weight, ends, None), None


class _GroupedLinear(torch.autograd.Function):
    """Multiplies each row by its expert's weight. If `probs` is given, a weighted SwiGLU comes first.

    As in a dense layer, the SwiGLU is computed again in the backward pass, and the weights' gradients go
    straight into the fp32 buffer.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, probs: Tensor | None, gelu: bool = False
    ) -> Tensor:
        is_needed = weights.requires_grad or probs is not None
        ctx.save_for_backward(x if is_needed else None, ends, probs)
        ctx.weights = weights
        ctx.gelu = gelu
        rows = x if probs is None else _weighted_swiglu(x, probs, gelu=gelu)
        return grouped_product(rows, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, Tensor | None, None]:  # type: ignore[override]
        x, ends, probs = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = grouped_product(grad, ctx.weights, ends)
        grad_probs = None
        if probs is not None:
            grad_x, grad_probs, x = _weighted_swiglu_backward(grad_x, x, probs, ctx.gelu)
        if ctx.weights.requires_grad:
            _add_weight_gradients(ctx.weights.main_grad, grad, x, ends)
        return grad_x, None, None, grad_probs, None


def _add_weight_gradients(total: Tensor, grad: Tensor, x: Tensor, ends: Tensor) -> None:
    if x.is_cuda:
        expert_kernels.add_weight_gradients(total, grad, x, ends)
        return
    cuts = ends[:-1].tolist()
    by_expert = zip(total, grad.tensor_split(cuts), x.tensor_split(cuts), strict=True)
    for expert_total, expert_grad, expert_x in by_expert:
        add_product(expert_total, expert_grad.T, expert_x)


@fused
def _weighted_swiglu(x: Tensor, probs: Tensor, *, gelu: bool = False) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    active = tanh_gelu(gate) if gelu else silu(gate)
    return (active * up * probs[:, None]).to(x.dtype)


def _weighted_swiglu_backward(
    grad: Tensor, x: Tensor, probs: Tensor, gelu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x and of `probs`, and the output, computed again."""
    if x.is_cuda:
        return expert_kernels.weighted_swiglu_backward(grad, x, probs, gelu)
    grad_x, active = swiglu_backward(grad * probs[:, None], x, gelu)
    return grad_x, (grad.float() * active).sum(-1), (active * probs[:, None]).to(x.dtype)


@fused
def _clamped_swiglu(x: Tensor, experts: Tensor, probs: Tensor, *, biases: Tensor, limit: float) -> Tensor:
    gate = x[:, 0::2] + biases[:, 0::2].index_select(0, experts)
    up = x[:, 1::2] + biases[:, 1::2].index_select(0, experts)
    gate = gate.clamp(max=limit)
    up = up.clamp(-limit, limit)
    return ((up + 1) * gate * (1.702 * gate).sigmoid() * probs[:, None]).to(x.dtype)


@fused
def _add_bias(x: Tensor, experts: Tensor, probs: Tensor, *, biases: Tensor) -> Tensor:
    """Add each row's bias, which the kernel looks up, so that no copy is stored for each token."""
    return (x + biases.index_select(0, experts) * probs[:, None]).to(x.dtype)


def _stacked(shape: tuple[int, int, int], split_axis: int, config: TransformerConfig) -> Any:
    """Return a module that holds one weight for all of this rank's experts, and maybe one bias."""
    holder: Any = torch.nn.Module()
    holder.weight = split_parameter(shape, config, split_axis)
    if config.add_bias_linear:
        holder.bias = split_parameter(shape[:2], config, 1)
    for parameter in holder.parameters():
        parameter.allreduce = False  # Megatron's mark for "reduce over the expert groups"
    return holder


class SharedExpert(torch.nn.Module):
    def __init__(self, config: TransformerConfig, gate: bool, **unused: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        width = config.moe_shared_expert_intermediate_size
        self.linear_fc1 = build_linear(ColumnLinear, hidden, 2 * width, config)
        self.linear_fc2 = build_linear(RowLinear, width, hidden, config)
        self.gate_weight = whole_parameter((1, hidden), config) if gate else None

    def forward(self, x: Tensor) -> Tensor:
        gate_and_up, _ = self.linear_fc1(x)
        output, _ = self.linear_fc2(gate_and_up, swiglu=True)
        return output if self.gate_weight is None else output * (x @ self.gate_weight.T).sigmoid()


class UngatedSharedExpert(torch.nn.Module):
    def __init__(self, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        width = config.moe_shared_expert_intermediate_size
        self.linear_fc1 = build_linear(ColumnLinear, config.hidden_size, width, config)
        self.linear_fc2 = build_linear(RowLinear, width, config.hidden_size, config)

    def forward(self, x: Tensor) -> Tensor:
        up, _ = self.linear_fc1(x)
        output, _ = self.linear_fc2(SquaredRelu.apply(up, None))
        return output


class Router(TopKRouter):
    """Megatron's router, whose logits are summed in fp32 with no fp32 copy of the tokens."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Megatron creates the router's parameters on the host, and a frozen model would leave them there.
        for weight in self.parameters():
            weight.data = weight.data.to(torch.cuda.current_device())

    def gating(self, x: Tensor) -> Tensor:
        logits = _Logits.apply(x.flatten(0, 1), self.weight).unsqueeze(1)
        return logits if self.bias is None else logits + self.bias


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        logits = x.new_zeros(len(x), len(weight), dtype=torch.float32)
        add_product(logits, x, weight.T)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (x,) = ctx.saved_tensors
        grad = grad.to(x.dtype)
        if ctx.weight.requires_grad:
            add_product(ctx.weight.main_grad, grad.T, x)
        return grad @ ctx.weight, None


class SigmoidRouter(Router):
    """Chooses experts by sigmoid scores plus a fixed bias, from the best groups of experts.

    Megatron's own router would move the bias, and does not always score a group by its two best experts.
    """

    def __init__(self, settings: SigmoidRouting, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        del self.expert_bias
        bias = torch.zeros(self.num_experts, dtype=torch.float32, device=torch.cuda.current_device())
        self.register_buffer("expert_bias", bias)

    def routing(self, logits: Tensor, **unused: Any) -> tuple[Tensor, Tensor]:
        scores = logits.view(-1, self.num_experts).sigmoid()
        biased = scores.detach() + self.expert_bias
        if self.router_replay:
            _, chosen = self.router_replay.get_replay_topk(biased, self.topk, None, None, self._best)
        else:
            _, chosen = self._best(biased, self.topk)
        taken = torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen.long(), True)
        weights = scores * taken
        return weights * (self.settings.scale / (weights.sum(-1, keepdim=True) + 1e-20)), taken

    def _best(self, biased: Tensor, count: int, **unused: Any) -> tuple[Tensor, Tensor]:
        """Return the scores and the indices of each token's best experts within its best groups."""
        groups = biased.unflatten(1, (self.settings.groups, -1))
        group_scores = groups.topk(2).values.sum(-1)
        best = group_scores.topk(self.settings.chosen_groups).indices
        left_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best, False)
        return groups.masked_fill(left_out[..., None], -torch.inf).flatten(1).topk(count)


def replay_routes(layer: Any) -> None:
    """Make a layer follow the routes that its micro-batch carries, or else record them there.

    The routes travel with the micro-batch, so pipelining and recompute cannot mix them up.
    """
    replay = layer.mlp.router.router_replay
    index = layer.layer_number - 1

    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        routes = kwargs["packed_seq_params"].routes.get(index)
        replay.target_topk_idx = (
            None if routes is None else routes.long()
        )  # an engine's are 8 or 16 bits wide
        action = "RECORD" if replay.target_topk_idx is None else "REPLAY_FORWARD"
        replay.set_router_replay_action(RouterReplayAction[action])

    def after(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        kwargs["packed_seq_params"].routes.setdefault(index, replay.get_recorded_indices())

    layer.register_forward_pre_hook(before, with_kwargs=True)
    layer.register_forward_hook(after, with_kwargs=True)
