import json
import os
import subprocess
import sys

import pytest

from testkit import tiny
from tests.e2e.harness import ROOT

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1e6}
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
UNTIED = {"tie_word_embeddings": False}
RECIPES = {
    "one-gpu.sh": ("qwen3", (28, 2048, 6144, 16, 8), {}, "1 GPU"),
    "eight-gpus.sh": ("qwen3", (36, 4096, 12288, 32, 8), UNTIED, "8 GPUs"),
    "several-nodes.sh": ("qwen3_moe", (48, 2048, 6144, 32, 4), UNTIED | EXPERTS, "24 GPUs"),
}


@pytest.mark.parametrize("recipe", sorted(path.name for path in (ROOT / "scripts" / "recipes").iterdir()))
def test_a_recipe_plans_from_a_config_alone(tmp_path, recipe):
    family, sizes, more, placement = RECIPES[recipe]
    model = tiny.config_only(tmp_path, family, **QWEN3, **dict(zip(SIZES, sizes, strict=True)), **more)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1 + 1?", "label": "2"}')
    variables = {"PYTHON": sys.executable, "MODEL": str(model), "DATA": "rows.jsonl", "OUT": "absent"}
    result = subprocess.run(
        [ROOT / "scripts" / "recipes" / recipe, "--dry-run", "--max-tokens-per-gpu", "9000"],
        env=os.environ | variables,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stderr
    assert f"placement  {placement}" in result.stdout
    assert "9000 tokens a micro-batch" in result.stdout
    warnings = [line for line in result.stdout.splitlines() if line.startswith("  warning")]
    assert all("host memory" in line for line in warnings)  # which is this machine's


def test_ray_job_stop_leaves_the_time_to_save(tmp_path):
    (tmp_path / "ray").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')  # shows what would be submitted
    (tmp_path / "ray").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MODEL": "m", "DATA": "d", "OUT": "o"}
    script = ROOT / "scripts/recipes/several-nodes.sh"
    words = subprocess.check_output([script], env=os.environ | variables, text=True).splitlines()
    environment = json.loads(words[words.index("--runtime-env-json") + 1])["env_vars"]
    assert int(environment["RAY_JOB_STOP_WAIT_TIME_S"]) >= 600
