"""The GPU paths, through train.py on one card. The jobs are small, so pytest-xdist can run them together."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from slimerl.data.dumps import save_dump
from tests import oracle, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.e2e, pytest.mark.timeout(900)]

GAP = "train/train_rollout_logprob_abs_diff"
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 128,
    "vocab_size": 128,
    "initializer_range": 0.04,
    "max_position_embeddings": 1024,
}
FAMILIES = {"qwen3": {}, "mistral": {"sliding_window": 200}, "qwen3_moe": {"moe_intermediate_size": 128}}
ENGINE = (  # the kernels that are quickest to compile, and a small cache
    "--sglang-attention-backend flashinfer --sglang-sampling-backend pytorch --sglang-grammar-backend none "
    "--sglang-disable-prefill-cuda-graph --sglang-cuda-graph-bs-decode 64 --sglang-max-total-tokens 20000"
)
SHARED = "--debug-single-gpu --actor-num-gpus-per-node 2"
HAS_TE = importlib.util.find_spec("transformer_engine") is not None


async def copied(args, sample):
    """The share of the reply that repeats the prompt's digit."""
    return sample.response.count(sample.label) / args.rollout_max_response_len


def kill_the_engine_once(args, groups):
    if groups[0][0].group_index == 8:
        for process in psutil.process_iter(["cmdline"]):
            command = process.info["cmdline"] or []
            if command[1:3] == ["-m", "slimerl_sglang.server"] and args.hf_checkpoint in command:
                process.kill()


def model(folder, family):
    return tiny.model(folder / "model", family, **SHAPE | FAMILIES[family])


def run(folder, flags, script="train.py"):
    command = [sys.executable, script, "--run-dir", str(folder), *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return lambda name: [line[name] for line in lines if name in line]


def replay(folder, family, flags, rollouts=2):
    """Returns the metrics, and the gradient norms of transformers in fp32."""
    checkpoint = model(folder, family)
    batches = [oracle.rollout(seed, prompt=300 + 100 * seed) for seed in range(rollouts)]
    network = oracle.load(checkpoint)
    for i, samples in enumerate(batches):
        for sample in samples:
            sample.loss_mask = [1] * sample.response_length
            sample.rollout_log_probs = oracle.log_probs(network, sample)[0].tolist()
        save_dump(f"{folder}/{{rollout_id}}.pt", i, samples)
    metrics = run(
        folder,
        f"--hf-checkpoint {checkpoint} --load-debug-rollout-data {folder}/{{rollout_id}}.pt "
        f"--num-rollout {rollouts} --actor-num-gpus-per-node 1 --max-tokens-per-gpu 1024 "
        f"--lr 1e-3 --adam-eps 1e-6 --lr-decay-style constant {flags}",
    )
    return metrics, oracle.grpo(checkpoint, batches)[1]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("qwen3", "--disable-weights-backuper --profile", id="dense"),
        pytest.param("qwen3", f"{SHARED} --tensor-model-parallel-size 2 --sequence-parallel", id="tp"),
        pytest.param("mistral", f"{SHARED} --context-parallel-size 2 --recompute-granularity full", id="cp"),
        pytest.param(
            "qwen3_moe",
            f"{SHARED} --expert-model-parallel-size 2 --offload-train --disable-weights-backuper",
            id="ep",
        ),
    ],
)
def test_replay_follows_transformers(tmp_path, family, flags):
    metrics, norms = replay(tmp_path, family, flags)
    assert metrics(GAP)[0] < 0.02
    assert metrics("train/grad_norm") == pytest.approx(norms, rel=0.05)


def test_pipeline_with_the_optimizer_on_the_host_resumes(tmp_path):
    flags = f"{SHARED} --pipeline-model-parallel-size 2 --optimizer-cpu-offload"
    flags += f" --save {tmp_path}/saved --load {tmp_path}/saved"
    replay(tmp_path, "qwen3", flags)
    metrics, norms = replay(tmp_path, "qwen3", flags, rollouts=4)
    assert metrics("train/grad_norm") == pytest.approx(norms, rel=0.05)


@pytest.mark.skipif(not HAS_TE, reason="needs slimerl[te]")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_transformer_engine_agrees_and_its_checkpoint_loads_without_it(tmp_path, monkeypatch, family):
    saved = f"--save {tmp_path}/saved --load {tmp_path}/saved"
    metrics, norms = replay(tmp_path, family, f"--transformer-impl transformer_engine {saved}")
    assert metrics(GAP)[0] < 0.02
    assert metrics("train/grad_norm") == pytest.approx(norms, rel=0.05)

    (tmp_path / "hide").mkdir()
    (tmp_path / "hide/transformer_engine.py").write_text("raise ModuleNotFoundError('transformer_engine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hide"), prepend=":")
    metrics, norms = replay(tmp_path, family, saved, rollouts=4)
    assert metrics("train/grad_norm") == pytest.approx(norms, rel=0.05)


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
    ],
)
def test_a_random_model_learns_to_copy(tmp_path, family, script, flags):
    (tmp_path / "prompts.jsonl").write_text(
        "".join(json.dumps({"input": d * 4, "label": d}) + "\n" for d in "1234")
    )
    metrics = run(
        tmp_path,
        f"--hf-checkpoint {model(tmp_path, family)} --prompt-data {tmp_path}/prompts.jsonl --label-key label "
        f"--custom-rm-path {__file__}:copied --rollout-batch-size 4 --n-samples-per-prompt 16 "
        "--num-rollout 60 --rollout-max-response-len 8 --lr 1e-3 "
        "--actor-num-gpus-per-node 1 --update-weight-buffer-size 1000000 "
        f"--save {tmp_path}/saved --async-save --save-interval 25 {ENGINE} {flags}",
        script,
    )
    rewards = metrics("rollout/raw_reward")
    print(f"reward {rewards[0]:.3f} to {rewards[-1]:.3f}; largest gap {max(metrics(GAP)):.4f}")
    assert rewards[0] < 0.1 and rewards[-1] > 0.6
    assert max(metrics(GAP)) < 0.05


def test_an_offloaded_engine_is_restarted_beside_the_trainer(tmp_path):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"input": "1111"}))
    metrics = run(
        tmp_path,
        f"--hf-checkpoint {model(tmp_path, 'qwen3')} --prompt-data {tmp_path}/prompts.jsonl --rm-type random "
        "--rollout-batch-size 4 --n-samples-per-prompt 4 --num-rollout 5 --rollout-max-response-len 8 "
        "--lr 1e-2 --actor-num-gpus-per-node 1 --colocate --offload "
        f"--rollout-sample-filter-path {__file__}:kill_the_engine_once {ENGINE}",
    )
    assert metrics("faults/engine_restarts")[-1] == 1
    assert len(metrics(GAP)) == 5 and max(metrics(GAP)) < 0.05
