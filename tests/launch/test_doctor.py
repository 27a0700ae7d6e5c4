"""The trial of `slimerl doctor` keeps a job's layout on a small model, and nothing else of the job."""

import json
import math

import numpy as np
import pytest

from slimerl.launch.doctor import engines, links
from slimerl.launch.doctor.gradients import LoneGradient, judge_gradient
from slimerl.launch.doctor.small_config import MANY_PARAMETERS
from slimerl.launch.doctor.trial import left_out
from slimerl.plan.hardware import GIB, Hardware, Node
from slimerl.plan.model_split import check_split, stage_layers
from slimerl.types.trainer import Deviation
from slimerl_megatron.models import FAMILIES
from testkit import released, tiny
from testkit.trials import trial_of

H100S = Hardware(
    tuple(Node(f"10.0.0.{i}", 64, 8, 2000 * GIB, 80 * GIB, "NVIDIA H100") for i in range(8)), shared=True
)
ONE_NODE = "--actor-num-gpus-per-node 8 --colocate --tensor-model-parallel-size 2"
GLM = """
--actor-num-nodes 8 --actor-num-gpus-per-node 8 --colocate --tensor-model-parallel-size 8
--pipeline-model-parallel-size 4 --context-parallel-size 2 --expert-model-parallel-size 16
--decoder-last-pipeline-num-layers 20 --rollout-num-gpus-per-engine 4 --optimizer-cpu-offload
"""


@pytest.mark.parametrize("name", released.MODELS)
def test_a_released_model_shrinks_and_keeps_its_kernels(tmp_path, name):
    flags = "--colocate" if name == "gemma3-1B" else ONE_NODE  # it has one key-value head
    plan, small, _ = trial_of(released.config_only(tmp_path / "job", name), flags, tmp_path, H100S)
    model = small.architecture
    has_many_experts = name in ("qwen3-next-80B-A3B", "minimax-m2")  # all are kept, up to the doctor's limit
    assert model.parameters < (MANY_PARAMETERS if has_many_experts else 150e6)
    assert set(model.layer_specs) == set(plan.model.layer_specs)
    for kept in (
        "heads",
        "kv_heads",
        "head_dim",
        "value_dim",
        "rotary_dim",
        "windowed",
        "recurrent",
        "experts",
    ):
        assert getattr(model, kept) == getattr(plan.model, kept)


def test_a_small_nemotron_needs_no_kernels_from_the_hub(tmp_path):
    job = released.config_only(tmp_path / "job", "nemotron-h-8B", use_mamba_kernels=True)
    _, small, _ = trial_of(job, ONE_NODE, tmp_path, H100S)
    assert (small.config["use_mamba_kernels"], small.config["hybrid_override_pattern"]) == (False, "M*-")


def test_the_sweep_has_every_family_that_is_no_plain_llama():
    tried = {family for family, _ in released.MODELS.values()}
    assert FAMILIES.keys() - tried == {"llama", "mistral", "kimi_k2"}


def test_the_layout_stays_that_of_the_large_model(tmp_path):
    job = released.config_only(tmp_path / "job", "glm4.5-355B-A32B", first_k_dense_replace=3)
    plan, small, trial = trial_of(job, f"{GLM} --sglang-quantization fp8", tmp_path, H100S)
    model = small.architecture
    trainer = trial.plan.trainer
    check_split(trainer.parallel, model, ranks=64)
    assert stage_layers(trainer.parallel, model.layers) == [1, 1, 1, 2]
    assert model.parameters < 400e6
    assert model.hidden % 128 == model.expert_ffn % (4 * 128) == model.ffn % (4 * 128) == 0  # FP8's blocks

    assert trial.plan.reservation == plan.reservation
    assert trainer.offload and trainer.optimizer_on_host and trainer.process == plan.trainer.process
    for ours, jobs in zip(trial.plan.generation.engines, plan.generation.engines, strict=True):
        assert (ours.slots, ours.transport) == (jobs.slots, jobs.transport)
        assert ours.server_flags.items() >= jobs.server_flags.items()
    lone = trial.lone_plan.trainer
    assert len(lone.slots) == 1 and not lone.offload and not lone.optimizer_on_host


def test_a_trial_knows_none_of_the_jobs_files_dashboards_and_servers(tmp_path):
    flags = """
    --device cpu --save /JOB/a --load /JOB/a --save-hf /JOB/b --ref-load /JOB/c --run-dir /JOB/d
    --prompt-data /JOB/e --save-debug-rollout-data /JOB/{rollout_id} --use-wandb --wandb-project JOB
    --update-weight-transport disk --update-weight-disk-dir /JOB/f --use-kl-loss --kl-loss-coef 0.1
    --rollout-external-engine-addrs JOB:1
    """
    plan, _, trial = trial_of(tiny.config_only(tmp_path / "job"), flags, tmp_path)
    assert "JOB" not in json.dumps(trial.config.flat())
    assert not trial.config.tracking.use_wandb
    assert trial.plan.generation is None
    assert left_out(plan) == ["the reference", "external engines, whose weights must stay"]


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    return trial_of(tiny.config_only(folder / "job"), "--device cpu", folder)[2].plan


@pytest.mark.parametrize(
    ("differences", "norm", "words"),
    [
        ((0, 1e-8), 1, "1 tensors are within 0.001"),
        ((0, 1), 1, "norm.weight by 0.71 on rank 1"),
        ((math.nan, 0), 1, "norm.weight by inf on rank 0"),
        ((0,), 1, "a part of norm.weight is optimised by no rank"),
        ((0, 0), 2, "their norm is 2"),
    ],
)
def test_a_gradient_is_judged(plan, differences, norm, words):
    expected = LoneGradient(tensors={"norm.weight": np.ones(2)}, norm=1)
    by_rank = [
        {"norm.weight": Deviation(elements=1, squared_difference=difference, squared_expected=1)}
        for difference in differences
    ]
    verdict = judge_gradient(plan, expected, norm, by_rank)
    assert words in verdict.text
    assert verdict.passed == ("within" in words)


@pytest.mark.parametrize(
    ("gap", "moved", "words"),
    [
        (0.01, 1.0, "2 engine(s) have a log-prob gap within 0.2"),
        (0.15, 0.15, "engine-1 on b has stale or wrong weights"),  # though it is within the job's limit
        (math.nan, 1.0, "engine-1 on b has stale or wrong weights"),
        (0.0, 0.0, "the step did not change"),
    ],
)
def test_an_update_is_judged(gap, moved, words):
    hosts = {"engine-0": "a", "engine-1": "b"}
    sampled = {"engine-0": np.zeros(4), "engine-1": np.full(4, gap)}
    scores = engines.Scores(engines=sampled, trainer=dict.fromkeys(hosts, np.zeros(4)))
    verdict = engines.judge_update(hosts, scores, moved, limit=0.2)
    assert words in verdict.text
    assert verdict.passed == ("within" in words)


def test_each_node_is_timed_alone_and_with_its_neighbours():
    assert links.node_groups(list("aabbcc")) == [
        ("one node", [[0, 1], [2, 3], [4, 5]]),
        ("two nodes", [[0, 1, 2, 3]]),
        ("two nodes", [[2, 3, 4, 5]]),
    ]
    assert links.node_groups(["a"]) == []
