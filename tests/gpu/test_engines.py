"""Engines that hold their weights in FP8, take an adapter, speculate or have a frozen one beside them."""

import re

import pytest
import yaml

from testkit import mtp, tiny
from tests.e2e.harness import GAP, assert_in_step, dumped, dumping, grpo, trained
from tests.e2e.judge import JUDGED, assert_judged_by
from tests.gpu.jobs import (
    DRAFT_EXPERTS,
    DRAFT_LATENT,
    EAGLE,
    ENGINE,
    LARGEST_FP8_GAP,
    LARGEST_GAP,
    LORA,
    MARKS,
    SHAPE,
    assert_the_base_would_not_pass,
    model,
)

pytestmark = MARKS

JOB = f"--actor-num-gpus-per-node 1 --lr 1e-3 --update-weight-buffer-size 500000 {ENGINE}"


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3", "--colocate"), ("qwen3_moe", "--debug-single-gpu --rollout-num-gpus 1")]
)
def test_an_fp8_engine(tmp_path, family, layout):
    flags = f"{grpo(model(tmp_path, family), tmp_path)} {JOB} {layout} --sglang-quantization fp8"
    run = trained(tmp_path / "run", f"{flags} --check-weight-update-equal")
    print(f"gaps with an FP8 engine: {run.series(GAP)}")
    assert_in_step(run, 3, LARGEST_FP8_GAP)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", "--colocate"),
        ("qwen3", "--colocate --offload --disable-decode-kernels"),
        ("qwen3_moe", "--debug-single-gpu --rollout-num-gpus 1"),
    ],
    ids=["weights stay", "weights go", "not colocated"],
)
def test_an_engine_takes_each_adapter(tmp_path, family, layout):
    run = trained(tmp_path / "run", f"{grpo(model(tmp_path, family), tmp_path)} {JOB} {layout} {LORA}")
    assert "gets the adapter" in run.output
    assert ("its cache is freed between turns" in run.output) == (layout == "--colocate")
    assert_in_step(run, 3, LARGEST_GAP)
    assert_the_base_would_not_pass(run)


def test_an_adapter_in_the_graphs_of_prefill(tmp_path):
    job = JOB.replace("--sglang-disable-prefill-cuda-graph", "--sglang-cuda-graph-bs-prefill 4 32 64 128")
    run = trained(tmp_path / "run", f"{grpo(model(tmp_path), tmp_path)} {job} --colocate {LORA}")
    assert re.search("Prefill batch.*cuda graph: True", (tmp_path / "run/logs/engine-0.log").read_text())
    assert_in_step(run, 3, LARGEST_GAP)
    assert_the_base_would_not_pass(run)


def test_a_frozen_engine_keeps_its_weights_through_the_trainers_turns(tmp_path):
    frozen = tiny.model(tmp_path / "judge", "llama", **SHAPE)
    judge = {"name": "judge", "model_path": str(frozen), "server_groups": [{"num_gpus": 1}]}
    actor = {"name": "actor", "server_groups": [{"num_gpus": 1}]}
    (path := tmp_path / "engines.yaml").write_text(yaml.safe_dump({"sglang": [actor, judge]}))
    flags = f"{grpo(model(tmp_path), tmp_path)} {JOB} --sglang-config {path} {dumping(tmp_path)} {JUDGED}"
    flags += " --colocate --offload --debug-single-gpu --actor-num-gpus-per-node 2"
    assert_in_step(trained(tmp_path / "run", flags), 3, LARGEST_GAP)
    assert_judged_by(frozen, dumped(tmp_path, 3)[-1], LARGEST_GAP)


def test_ngram_drafts(tmp_path):
    flags = f"{grpo(model(tmp_path), tmp_path)} {JOB} --colocate --sglang-speculative-algorithm NGRAM"
    assert_in_step(trained(tmp_path / "run", f"{flags} --sglang-cuda-graph-bs-decode 16"), 3, LARGEST_GAP)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("glm4_moe", DRAFT_EXPERTS), ("deepseek_v3", DRAFT_EXPERTS | DRAFT_LATENT)],
    ids=["bf16", "fp8"],
)
def test_eagle_drafts_with_the_checkpoints_own_layer(tmp_path, family, sizes):
    mtp.add_layer(checkpoint := tiny.model(tmp_path / "model", family, **SHAPE | sizes))
    if quantised := family == "deepseek_v3":
        tiny.quantise(checkpoint, (128, 128))
    run = trained(tmp_path / "run", f"{grpo(checkpoint, tmp_path)} {JOB} --colocate {EAGLE}")
    print(f"gaps with a draft: {run.series(GAP)}")
    assert ("in FP8" in run.output) == quantised
    assert_in_step(run, 3, LARGEST_FP8_GAP if quantised else LARGEST_GAP)
