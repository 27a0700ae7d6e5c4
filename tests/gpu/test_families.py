"""Each family runs the live loop at its released head and layer sizes, with few layers and experts."""

import json

import pytest
import torch

from testkit import released, tiny
from tests.e2e.harness import GAP, assert_in_step, grpo, trained
from tests.gpu.jobs import (
    DELTA_NET,
    ENGINE,
    LORA,
    MAMBA,
    MARKS,
    TRITON,
    VISION,
    assert_the_base_would_not_pass,
)

pytestmark = MARKS

GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
JOBS = {
    "qwen2.5-7B": ({}, ""),
    "mimo-7B": ({}, ""),
    "qwen3-vl-2B": ({}, VISION),
    "qwen3.5-0.8B": ({"full_attention_interval": 2}, DELTA_NET),
    "qwen3.5-35B-A3B": ({"full_attention_interval": 2, "num_experts": 16}, DELTA_NET),
    "qwen3-next-80B-A3B": (
        {"full_attention_interval": 2, "num_experts": 32},
        f"{DELTA_NET} --use-rollout-routing-replay",
    ),
    "minimax-m2": ({"num_local_experts": 16}, f"{TRITON} --use-rollout-routing-replay"),
    "nemotron-nano-9B-v2": ({"hybrid_override_pattern": "M*-"}, MAMBA),
    "nemotron3-nano-30B-A3B": ({"hybrid_override_pattern": "M*E", "n_routed_experts": 16}, MAMBA),
    "nemotron3-super-120B-A12B": (
        {"hybrid_override_pattern": "M*E", "n_routed_experts": 32},
        f"{MAMBA} --use-rollout-routing-replay",
    ),
    "phi-4": ({}, TRITON),
    "glm4-9B": ({}, TRITON),
    "glm4.5-355B-A32B": ({"n_routed_experts": 16}, TRITON),
    "glm4.7-30B-A3B": ({"n_routed_experts": 16}, TRITON),
    "moonlight": ({"n_routed_experts": 16}, TRITON),
    "gpt-oss-20B": ({"num_local_experts": 8}, TRITON),
    "gemma3-4B": (GEMMA, ""),
    "gemma4-31B": (GEMMA, ""),
    "gemma4-26B-A4B": (GEMMA | {"num_experts": 16}, "--use-rollout-routing-replay"),
}


def checkpoint(folder, name):
    with torch.device("cuda"):
        model = released.model(folder / "model", name, num_hidden_layers=2, vocab_size=128, **JOBS[name][0])
    torch.cuda.empty_cache()
    return model


def run_in_step(folder, name, model, flags="--lr 1e-5"):
    job = f"{grpo(model, folder)} --colocate --actor-num-gpus-per-node 1 {ENGINE} {JOBS[name][1]} {flags}"
    rows = ({"input": f"{i}: " + "Go on. " * 30, "label": ""} for i in range(12))  # longer than a window
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = trained(folder / "run", job)
    print(f"gaps of {name}: {run.series(GAP)}")
    assert_in_step(run, 3, 0.1)
    return run


@pytest.mark.parametrize("name", JOBS)
def test_the_engine_follows_the_trainer(tmp_path, name):
    run_in_step(tmp_path, name, checkpoint(tmp_path, name))


@pytest.mark.parametrize("name", ["qwen2.5-7B", "qwen3.5-0.8B", "glm4-9B", "gpt-oss-20B", "moonlight"])
def test_the_engine_follows_an_adapter(tmp_path, name):
    run = run_in_step(tmp_path, name, checkpoint(tmp_path, name), LORA)
    assert ("gets the adapter" in run.output) == (name != "moonlight")
    assert_the_base_would_not_pass(run)


def test_gpt_oss_with_a_config_that_says_float32(tmp_path):
    model = checkpoint(tmp_path, "gpt-oss-20B")
    tiny.edit_config(model, dtype="float32")
    run_in_step(tmp_path, "gpt-oss-20B", model)


def test_gpt_oss_from_an_mxfp4_checkpoint(tmp_path):
    tiny.give_mxfp4_experts(model := checkpoint(tmp_path, "gpt-oss-20B"), (118, 121))
    assert "the mxfp4 checkpoint is trained" in run_in_step(tmp_path, "gpt-oss-20B", model).output
