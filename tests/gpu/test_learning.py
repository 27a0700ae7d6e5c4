"""The whole loop on a GPU learns."""

import json

import pytest

from tests.e2e.harness import GAP, trained
from tests.gpu.jobs import ENGINE, LARGEST_FP8_GAP, LARGEST_GAP, MARKS, model

pytestmark = MARKS


async def copied(args, sample):
    """The share of the reply that repeats the prompt's digit."""
    return sample.response.count(sample.label) / args.rollout_max_response_len


@pytest.mark.parametrize(
    ("family", "script", "flags"),
    [
        pytest.param(
            "qwen3",
            "train.py",
            "--colocate --offload --disable-weights-backuper --check-weight-update-equal",
            id="ipc",
        ),
        pytest.param(
            "qwen3",
            "train_async.py",
            "--debug-single-gpu --rollout-num-gpus 1 --use-tis --max-weight-staleness 0",
            id="nccl",
        ),
        pytest.param(
            "qwen3_moe",
            "train.py",
            "--colocate --use-rollout-routing-replay --disable-weights-backuper",
            id="moe",
        ),
        pytest.param("qwen3", "train.py", "--colocate --fp8-format hybrid", id="fp8"),
    ],
)
def test_a_random_model_learns_to_copy(tmp_path, family, script, flags):
    """The prompts are long enough for the decode kernel to share them."""
    (tmp_path / "prompts.jsonl").write_text(
        "".join(json.dumps({"input": d * 150, "label": d}) + "\n" for d in "1234")
    )
    run = trained(
        tmp_path / "run",
        f"--hf-checkpoint {model(tmp_path, family)} --prompt-data {tmp_path}/prompts.jsonl --label-key label "
        f"--custom-rm-path {__file__}:copied --rollout-batch-size 4 --n-samples-per-prompt 16 "
        "--num-rollout 60 --rollout-max-response-len 8 --lr 1e-3 "
        "--actor-num-gpus-per-node 1 --update-weight-buffer-size 1000000 "
        f"--save {tmp_path}/saved --async-save --save-interval 25 {ENGINE} {flags}",
        script=script,
    )
    rewards = run.series("rollout/raw_reward")
    print(f"reward {rewards[0]:.3f} to {rewards[-1]:.3f}; largest gap {max(run.series(GAP)):.4f}")
    assert rewards[0] < 0.1 and rewards[-1] > 0.6
    assert max(run.series(GAP)) < (LARGEST_FP8_GAP if "fp8" in flags else LARGEST_GAP)
