"""As much of the GPU's path as a CPU can run: bf16, and each fused function traced as one graph."""

import sys

import numpy as np
import pytest
import torch

from slimerl.batching.context_ranks import deal_in_turn
from slimerl.batching.tree import build_tree
from slimerl.plan import plan
from testkit import images, oracle, ranks
from tests.trainer import image_rollouts
from tests.trainer.check import column

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def traced(function):
    torch._dynamo.config.disable, torch._dynamo.config.recompile_limit = False, 64
    return torch.compile(function.__wrapped__, backend="aot_eager", fullgraph=True, dynamic=False)


def _in_bf16(setup, rollouts):
    plan.dtype_on = lambda device: "bfloat16"
    for name, module in list(sys.modules.items()):
        for key, value in vars(module).items() if name.startswith("slimerl_megatron.") else ():
            if key == "add_product":
                setattr(module, key, lambda total, a, b: total.add_(a @ b))
            elif key.startswith("_") and hasattr(value, "__wrapped__"):
                setattr(module, key, traced(value))
    return ranks.train_on_this_rank(setup, rollouts)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3", "--lora-rank 4"),
        ("qwen3_5_moe", ""),
        ("glm4", ""),
        ("mimo", "--enable-mtp-training"),
        ("glm4_moe_lite", ""),
        ("gpt_oss", ""),
        ("gemma4", ""),
        ("nemotron_h", ""),
        ("images", f"{images.KEYS} {image_rollouts.TRAINED}"),
    ],
)
def test_a_step_is_near_that_in_fp32(tiny_model, tmp_path, family, flags):
    if family == "images":
        model, rollouts = images.model(tmp_path), image_rollouts.ROLLOUTS[:1]
    else:
        model, rollouts = tiny_model(family), [oracle.rollout(0)]
    rounded = ranks.on_ranks(1, _in_bf16, ranks.set_up(model, flags, 1), rollouts)
    exact = column(ranks.train(model, flags, rollouts), "grad_norm")
    assert exact != column(rounded, "grad_norm") == pytest.approx(exact, rel=0.1)


def _both_attentions(window, sinks, cp):
    from slimerl_megatron.layers import tree_attention as kernels

    rng = np.random.default_rng(0)
    tree = build_tree([np.r_[np.arange(90), rng.integers(9, size=n)] for n in (70, 5, 60)], True, 256, 128)
    split = kernels.ContextSplit(deal_in_turn(tree, cp, 128), cp - 1, torch.device("cpu"))
    query, key, value = torch.randn(256 // cp, 4, 24), torch.randn(256, 2, 24), torch.randn(256, 2, 16)
    tables = list(map(torch.from_numpy, kernels.block_tables(tree, split, window)))
    fixed = {
        "ends": torch.from_numpy(tree.ends),
        "positions": torch.from_numpy(tree.positions),
        "nodes": torch.from_numpy(split.nodes).int() if cp > 1 else None,
        "options": {},
    }
    flex = traced(kernels._flex_kernel)(query, key, value, tables=tables, window=window, sinks=sinks, **fixed)
    return float((flex - kernels._sdpa(tree, split, window, None)(query, key, value, sinks)).abs().max())


@pytest.mark.parametrize(("window", "sinks", "cp"), [(None, None, 1), (12, torch.tensor([-1.0, 0, 1, 3]), 2)])
def test_flex_attention_equals_the_cpus(window, sinks, cp):
    assert ranks.on_ranks(1, _both_attentions, window, sinks, cp) < 1e-5
