"""Deaths on a GPU, where memory is parked and weights go by CUDA IPC or NCCL."""

import signal
import subprocess
import sys

import pytest

from slimerl.cluster import reaper
from tests.e2e.harness import (
    GAP,
    HOOKS,
    assert_each_prompt_once,
    assert_in_step,
    dumping,
    faults,
    grpo,
    train,
    trained,
)
from tests.gpu.jobs import ENGINE, LARGEST_GAP, MARKS, model

pytestmark = MARKS

JOB = f"--actor-num-gpus-per-node 1 --lr 1e-3 --update-weight-buffer-size 500000 {ENGINE}"
STRIKING = (
    f"--dynamic-sampling-filter-path {HOOKS}.strike_engine --sglang-server-concurrency 2 "
    "--rollout-health-check-interval 1 --rollout-health-check-timeout 30"
)
IPC, NCCL = "--colocate --offload", "--debug-single-gpu --rollout-num-gpus 1"
UNTAKEN_BUCKET = """
import torch
from slimerl_megatron.update_weight.ipc import Shareable

bucket = Shareable(2**24, torch.device("cuda"))
bucket.handle([], 0)
print(torch.cuda.memory_allocated())
del bucket
print(torch.cuda.memory_allocated())
"""


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        pytest.param(IPC, "generation scheduler SIGABRT", id="ipc-generation-abort"),
        pytest.param(IPC, "update scheduler SIGKILL", id="ipc-update-kill"),
        pytest.param(NCCL, "update scheduler SIGKILL", id="nccl-update-kill"),
        pytest.param(NCCL, "update scheduler SIGSTOP", id="nccl-update-stop"),
    ],
)
def test_a_signal_to_an_engine(tmp_path, layout, fault):
    flags = f"{grpo(model(tmp_path), tmp_path, 4)} {JOB} {layout} {STRIKING} {dumping(tmp_path)}"
    run = trained(tmp_path / "run", flags, env=faults(None, fault))
    assert [event["kind"] for event in run.records("events")] == ["engine_restart"]
    assert_in_step(run, 4, LARGEST_GAP)
    assert_each_prompt_once(tmp_path, 4)


def test_a_killed_rank_resumes_and_a_killed_driver_leaves_nothing(tmp_path):
    flags = (
        f"{grpo(model(tmp_path), tmp_path, 1000)} {JOB} {IPC} --num-steps-per-rollout 2 "
        f"--custom-megatron-before-train-step-hook-path {HOOKS}.kill_the_last_rank_once "
        f"--save {tmp_path}/save --save-interval 2 --keep-last-checkpoints 1"
    )
    with train(tmp_path / "run", flags, env={"SIGNAL": "SIGKILL"}) as run:
        run.wait_until(lambda: 5 in run.series("rollout/step"))
        run.look()
        run.process.kill()
        run.finish(-signal.SIGKILL)
    assert [event["kind"] for event in run.records("events")] == ["trainer_restart", "resume"]
    assert run.series("train/step")[:10] == [0, 1, 2, 3, 4, 4, 5, 6, 7, 8]
    assert max(run.series(GAP)) < LARGEST_GAP


def test_a_bucket_that_no_engine_took_is_freed():
    process = reaper.start([sys.executable, "-c", UNTAKEN_BUCKET], stdout=subprocess.PIPE)
    held, after = map(int, process.stdout.read().split())
    reaper.stop(process)
    assert (held, after) == (2**24, 0)
