"""A rank's experts as two grouped matrix products, and routing replay."""

from typing import Any

import torch
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router_replay import RouterReplayAction
from torch import Tensor
from torch.nn.functional import silu

from slimerl_megatron.device import fused, grouped_product, parameter


class GroupedExperts(torch.nn.Module):
    def __init__(self, count: int, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.linear_fc1 = _stacked((count, 2 * width, config.hidden_size), 1, config)
        self.linear_fc2 = _stacked((count, config.hidden_size, width), 2, config)

    def forward(self, tokens: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        active = _weighted_swiglu(grouped_product(tokens, self.linear_fc1.weight, counts), probs)
        return grouped_product(active, self.linear_fc2.weight, counts), None


@fused
def _weighted_swiglu(x: Tensor, probs: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (silu(gate) * up * probs[:, None]).to(x.dtype)


def _stacked(shape: tuple[int, int, int], split_axis: int, config: TransformerConfig) -> Any:
    holder: Any = torch.nn.Module()
    holder.weight = parameter(shape, config.params_dtype)
    set_tensor_model_parallel_attributes(holder.weight, True, split_axis, 1)
    holder.weight.allreduce = False  # Megatron's mark for "reduce over the expert groups"
    return holder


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
