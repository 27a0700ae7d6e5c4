"""Every family and every layout trains exactly as transformers does."""

import functools
import json
import shutil
from dataclasses import replace

import pytest

from slimerl.config.hub import read_architecture
from testkit import oracle, ranks, tiny
from testkit.ranks import CP, EP, PP, TP

pytestmark = pytest.mark.e2e

ROLLOUTS = [oracle.rollout(0), oracle.rollout(1)]
LATER_EXPERTS = ("glm4_moe", "glm4_moe_lite", "deepseek_v3", "gpt_oss")
SMALL = "--max-tokens-per-gpu 48 --log-probs-chunk-size 16"


@functools.cache
def reference(model, steps=1, temperature=1.0):
    return oracle.grpo(model, ROLLOUTS, steps, temperature)


def check(model, flags, folder, **settings):
    metrics = ranks.train(model, flags, ROLLOUTS, folder / "export")
    trained, norms = reference(model, **settings)
    assert [step["train/grad_norm"] for step in metrics] == pytest.approx(norms, rel=1e-4)
    assert oracle.weight_error(trained, folder / "export") < 1e-4
    assert oracle.weight_error(trained, model) > 1e-3


@pytest.mark.parametrize("sharing", ["", "--disable-prefix-sharing"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family(tiny_model, tmp_path, family, sharing):
    check(tiny_model(family), sharing, tmp_path)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3", "--actor-num-gpus-per-node 2"),
        ("qwen3", TP),
        ("qwen3", f"{TP} --sequence-parallel"),
        ("qwen2", f"{TP} --sequence-parallel --update-weight-buffer-size 4096"),
        ("qwen3", PP),
        ("qwen3", CP),
        ("mistral", CP),
        ("qwen3", f"{TP} {PP} --sequence-parallel"),
        ("qwen2", f"{TP} {CP} --sequence-parallel"),
        ("llama", f"{PP} --actor-num-gpus-per-node 4 --micro-batch-size 2"),
        ("qwen3", f"{PP} {CP} --recompute-granularity full"),
        ("qwen3", "--recompute-granularity full --recompute-method block --keep-zero-advantage-samples"),
        ("qwen3_moe", EP),
        ("qwen3_moe", f"{EP} {TP}"),
        ("qwen3_moe", f"{EP} {TP} --expert-tensor-parallel-size 2"),
        ("qwen3_moe", f"{EP} {PP} {CP} --recompute-granularity full"),
        ("qwen3_5", f"{TP} {CP}"),
        ("qwen3_5", f"{TP} {PP} --sequence-parallel --recompute-granularity full"),
        ("qwen3_5_moe", f"{TP} {EP} --expert-tensor-parallel-size 2"),
        ("qwen3_5_moe", f"{PP} {CP} {EP}"),
        ("glm4", f"{TP} {CP} --sequence-parallel"),
        ("glm4", f"{TP} {PP}"),
        pytest.param("qwen3_next", f"{TP} {CP} {EP}", marks=pytest.mark.slow),
        pytest.param("minimax_m2", f"{TP} {EP} --sequence-parallel", marks=pytest.mark.slow),
        pytest.param(
            "gemma3", f"{TP} {PP} --sequence-parallel --recompute-granularity full", marks=pytest.mark.slow
        ),
        pytest.param("nemotron_h", f"{TP} {CP} {EP}", marks=pytest.mark.slow),
        pytest.param("phi3", TP, marks=pytest.mark.slow),
        *((family, flags) for family in LATER_EXPERTS for flags in (f"{TP} {EP}", f"{PP} {CP} {EP}")),
    ],
)
def test_layout(tiny_model, tmp_path, family, flags):
    check(tiny_model(family), f"{SMALL} {flags}", tmp_path)


def test_a_delta_net_hands_its_state_across_chunks_and_forks(tiny_model, tmp_path):
    model, samples = tiny_model("qwen3_5"), oracle.rollout(0, sizes=[5, 4], prompt=126)
    (step,) = ranks.train(model, CP, [samples], tmp_path)
    trained, norms = oracle.grpo(model, [samples])
    assert step["train/grad_norm"] == pytest.approx(norms[0], rel=1e-4)
    assert oracle.weight_error(trained, tmp_path) < 1e-4
    assert step["perf/tokens_saved_ratio"] > 0.7


def test_the_flops_count_only_the_keys_in_a_window(tiny_model):
    samples = [replace(sample, loss_mask=None) for sample in oracle.rollout(0, sizes=[3], prompt=20)]
    model = tiny_model("mistral")
    (step,) = ranks.train(model, "--disable-prefix-sharing", [samples])
    keys = [min(place, 12) for sample in samples for place in range(1, len(sample.tokens))]
    expected = read_architecture(model).forward_flops(
        tokens=len(keys), attended=sum(keys), loss_tokens=sum(sample.response_length for sample in samples)
    )
    assert 1e12 * step["perf/actor_train_tflops"] * step["perf/actor_train_time"] == pytest.approx(
        3 * expected
    )


@pytest.mark.slow
def test_mamba_hands_its_state_across_chunks_and_forks(tiny_model, tmp_path):
    """transformers is wrong past one chunk, and raises steps to time_step_min. We read neither field."""
    theirs = tiny_model("nemotron_h", hybrid_override_pattern="ME*M", moe_latent_size=None)
    ours = shutil.copytree(theirs, tmp_path / "model")
    tiny.edit_config(ours, chunk_size=16, time_step_min=0.5, rope_theta=100.0)
    samples = oracle.rollout(0, sizes=[5, 4], prompt=126)
    (step,) = ranks.train(ours, f"{PP} --recompute-granularity full", [samples], tmp_path / "export")
    trained, norms = oracle.grpo(theirs, [samples])
    assert step["train/grad_norm"] == pytest.approx(norms[0], rel=1e-4)
    assert oracle.weight_error(trained, tmp_path / "export") < 1e-4
    assert step["perf/tokens_saved_ratio"] > 0.7


def test_uneven_stages(tiny_model, tmp_path):
    check(tiny_model(num_hidden_layers=3), f"{SMALL} {PP}", tmp_path)


def test_several_steps_at_a_temperature(tiny_model, tmp_path):
    flags = f"{SMALL} --actor-num-gpus-per-node 2 --global-batch-size 8 --rollout-batch-size 16"
    check(tiny_model(), f"{flags} --rollout-temperature 0.7", tmp_path, steps=2, temperature=0.7)


def test_ranks_with_no_loss_token_add_zero(tiny_model, tmp_path):
    samples = oracle.rollout(0, sizes=[2], prompt=1)
    metrics = ranks.train(
        tiny_model("qwen3_moe"), f"--actor-num-gpus-per-node 6 {CP} {EP}", [samples], tmp_path
    )
    trained, norms = oracle.grpo(tiny_model("qwen3_moe"), [samples])
    assert metrics[0]["train/grad_norm"] == pytest.approx(norms[0], rel=1e-4)
    assert oracle.weight_error(trained, tmp_path) < 1e-4


def test_every_token_masked_skips_the_step(tiny_model, tmp_path):
    samples = oracle.rollout(0)
    for sample in samples:
        sample.loss_mask = [0] * sample.response_length
    assert ranks.train(tiny_model(), "", [samples], tmp_path)[0]["train/skipped"] == 1
    assert oracle.weight_error(oracle.load(tiny_model()), tmp_path) == 0


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_scaling_past_position_200(tmp_path, scaling, nested):
    model = tiny.model(tmp_path, "llama", head_dim=16)
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"]
    config |= (
        {"rope_parameters": scaling | {"rope_theta": 500.0}}
        if nested
        else {"rope_scaling": scaling, "rope_theta": 500.0}
    )
    (model / "config.json").write_text(json.dumps(config))
    samples, network = oracle.rollout(0, sizes=[4], prompt=300), oracle.load(model)
    for sample in samples:
        sample.loss_mask = [1] * sample.response_length
        sample.rollout_log_probs = oracle.log_probs(network, sample, 0.7)[0].tolist()
    (step,) = ranks.train(model, "--rollout-temperature 0.7", [samples])
    assert step["train/train_rollout_logprob_abs_diff"] < 1e-5


@pytest.mark.parametrize("layout", [f"{PP} --actor-num-gpus-per-node 4", f"{TP} --sequence-parallel"])
def test_a_step_may_accumulate_in_several_calls(tiny_model, tmp_path, layout):
    setup = ranks.set_up(tiny_model(), f"{layout} --micro-batch-size 1", 2)
    ranks.on_ranks(
        len(setup.plan.trainer.slots), ranks.train_on_this_rank, setup, ROLLOUTS, 0, tmp_path, None, (), 2
    )
    assert oracle.weight_error(oracle.grpo(tiny_model(), ROLLOUTS)[0], tmp_path) < 1e-4
