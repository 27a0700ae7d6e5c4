"""Each family runs the live loop at its released head and layer sizes, with few layers and experts."""

import json

import pytest
import torch

from tests import released
from tests.e2e.harness import GAP, assert_in_step, grpo, trained
from tests.gpu.jobs import ENGINE, MARKS

pytestmark = MARKS

TRITON = "--sglang-attention-backend triton"
DELTA_NET = f"{TRITON} --sglang-max-mamba-cache-size 128 --sglang-mm-attention-backend triton_attn"
JOBS = {
    "qwen3.5-0.8B": ({"full_attention_interval": 2}, DELTA_NET),
    "qwen3.5-35B-A3B": ({"full_attention_interval": 2, "num_experts": 16}, DELTA_NET),
    "glm4-9B": ({}, TRITON),
    "glm4.5-355B-A32B": ({"n_routed_experts": 16}, TRITON),
    "glm4.7-30B-A3B": ({"n_routed_experts": 16}, TRITON),
    "moonlight": ({"n_routed_experts": 16}, TRITON),
    "gpt-oss-20B": ({"num_local_experts": 8}, TRITON),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_engine_follows_the_trainer(tmp_path, name):
    sizes, flags = JOBS[name]
    with torch.device("cuda"):
        model = released.model(tmp_path / "model", name, num_hidden_layers=2, vocab_size=128, **sizes)
    torch.cuda.empty_cache()
    job = f"{grpo(model, tmp_path)} --colocate --actor-num-gpus-per-node 1 --lr 1e-5 {ENGINE} {flags}"
    rows = ({"input": f"{i}: " + "Go on. " * 30, "label": ""} for i in range(12))  # longer than a window
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = trained(tmp_path / "run", job)
    print(f"gaps of {name}: {run.series(GAP)}")
    assert_in_step(run, 3, 0.1)
