"""Each family runs the whole loop, and its engine agrees with the trainer after every update."""

import shutil

import pytest

from testkit import tiny
from tests.e2e.harness import assert_in_step, grpo, trained

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

ONE_UNIT_A_BUCKET = "--update-weight-buffer-size 1"  # SGLang says nothing when it drops a tensor
LORA = "--lora-rank 4 --lora-alpha 16"


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_5", ""),
        ("qwen3_5_moe", "--colocate"),
        ("qwen3_next", "--colocate --use-rollout-routing-replay"),
        ("glm4", ""),
        ("mimo", "--enable-mtp-training"),
        ("glm4_moe", "--use-rollout-routing-replay"),
        ("glm4_moe_lite", f"{LORA} --lora-target-modules all-linear"),
        ("gpt_oss", "--colocate"),
    ],
)
def test_an_engine_that_starts_from_dummy_weights(tiny_model, tmp_path, family, flags):
    model = shutil.copytree(tiny_model(family), tmp_path / "model")
    tiny.edit_config(model, dtype="bfloat16")  # as released; a CPU still computes in fp32
    job = f"{grpo(model, tmp_path, 2)} {ONE_UNIT_A_BUCKET} {flags}"
    assert_in_step(run := trained(tmp_path / "run", job), 2)
    assert min(run.series("rollout/prefix_cache_hit_rate")) > 0.9  # each prompt is prefilled once


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_the_routers_of_an_engine_in_bf16_follow_the_updates(tiny_model, tmp_path, family):
    """With routers that keep their first weights, the gap is over 0.05."""
    job = f"{grpo(tiny_model(family), tmp_path, 2)} --sglang-dtype bfloat16 --max-logprob-gap 1"
    assert_in_step(trained(tmp_path, job), 2, 0.02)


@pytest.mark.parametrize(("name", "query_rank"), [("deepseek_v3", None), ("kimi_k2", 24)])
def test_deepseek_from_an_fp8_checkpoint(tiny_model, tmp_path, name, query_rank):
    tiny.quantise(
        model := shutil.copytree(tiny_model("deepseek_v3", q_lora_rank=query_rank), tmp_path / "model")
    )
    tiny.edit_config(model, model_type=name)
    assert_in_step(trained(tmp_path / "run", f"{grpo(model, tmp_path, 2)} {ONE_UNIT_A_BUCKET}"), 2)


def test_minimax_from_an_fp8_checkpoint_with_the_engines_routes(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("minimax_m2"), tmp_path / "model")
    tiny.quantise(model)
    job = f"{grpo(model, tmp_path, 2)} {ONE_UNIT_A_BUCKET} --use-rollout-routing-replay"
    assert_in_step(trained(tmp_path / "run", job), 2)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma3", "--colocate --check-weight-update-equal"),
        (
            "gemma4",
            f"{ONE_UNIT_A_BUCKET} --use-rollout-routing-replay --rollout-top-p 0.9 --rollout-top-k 50",
        ),
    ],
)
def test_gemma_with_samples_longer_than_its_window(tiny_model, tmp_path, family, flags):
    model = tiny_model(family, sliding_window=5)
    run = trained(tmp_path, f"{grpo(model, tmp_path, 2)} --rollout-temperature 0.8 {flags}")
    assert_in_step(run, 2)


def test_nemotron_as_transformers_saves_it(tiny_model, tmp_path):
    """The check sees an engine that skipped the embedding, or that holds A_log otherwise after an update."""
    model = shutil.copytree(tiny_model("nemotron_h", hybrid_override_pattern="ME*M-E"), tmp_path / "model")
    tiny.rename(model, "backbone.embeddings.weight", "backbone.embedding.weight")
    flags = f"{ONE_UNIT_A_BUCKET} --colocate --use-rollout-routing-replay --check-weight-update-equal"
    assert_in_step(run := trained(tmp_path / "run", f"{grpo(model, tmp_path, 2)} {flags}"), 2)
    assert min(run.series("rollout/prefix_cache_hit_rate")) > 0.9


def test_phi_from_an_int4_checkpoint(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("phi3"), tmp_path / "model")
    tiny.pack_int4(model, names="layers", group_size=16)
    assert_in_step(trained(tmp_path / "run", f"{grpo(model, tmp_path, 2)} {ONE_UNIT_A_BUCKET}"), 2)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_5", "--colocate"),
        ("glm4", "--lora-target-modules v_proj gate_up_proj"),
        ("gpt_oss", "--disable-decode-kernels"),
        ("qwen2", "--rollout-num-gpus 2 --rollout-num-gpus-per-engine 2"),
    ],
)
def test_an_engine_that_takes_the_adapter(tiny_model, tmp_path, family, flags):
    run = trained(tmp_path, f"{grpo(tiny_model(family), tmp_path)} {LORA} {flags}")
    assert "gets the adapter" in run.output
    assert_in_step(run, 3)
