"""`slimerl eval` scores a model or a checkpoint, with no training data and none of a run's flags."""

import json
import shutil
import signal
from pathlib import Path

import pytest

import slimerl
from slimerl.data.dumps import load_dump
from slimerl.launch import score_model
from slimerl.types.errors import Terminated
from testkit import oracle, tiny
from tests.e2e import harness

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHECKPOINT = FIXTURES / "version_5/checkpoint"


def test_what_would_give_a_wrong_score_or_lose_records_is_refused(folder, tmp_path):
    model = folder / "model"
    options = {"eval_prompt_data": folder / "prompts.jsonl", "rm_type": "random", "device": "cpu"}
    with pytest.raises(slimerl.UsageError, match="nothing to evaluate on"):
        slimerl.evaluate(model, prompt_data=folder / "prompts.jsonl")
    with pytest.raises(slimerl.UsageError, match="external engines keep their own weights"):
        slimerl.evaluate(
            CHECKPOINT, hf_checkpoint=model, rollout_external_engine_addrs="127.0.0.1:1", **options
        )
    trained = {"hf_checkpoint": "model", "max_engine_restarts": 5, "num_rollout": 10}
    (tmp_path / "options.json").write_text(json.dumps(trained))
    with pytest.raises(slimerl.UsageError, match="is a training run's"):
        slimerl.evaluate(model, run_dir=tmp_path, **options)


def test_a_sigterm_before_the_job_starts_leaves_no_export(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(score_model, "export_model", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    options = {"eval_prompt_data": folder / "prompts.jsonl", "rm_type": "random", "device": "cpu"}
    with pytest.raises(Terminated):
        slimerl.evaluate(CHECKPOINT, hf_checkpoint=folder / "model", run_dir=tmp_path / "run", **options)
    assert not list(tmp_path.glob("run/.weights-*"))


def test_a_training_jobs_flags_start_no_trainer(folder, capsys):
    flags = (
        f"--hf-checkpoint elsewhere --prompt-data missing --save s --lora-rank 2 --skip-eval-before-train "
        f"--eval-prompt-data {folder}/prompts.jsonl --rm-type random --device cpu --dry-run"
    )
    assert slimerl.evaluate(folder / "model", flags.split()) == {}
    output = capsys.readouterr().out
    assert "--hf-checkpoint, --lora-rank, --prompt-data, --save, --skip-eval-before-train: not used" in output
    rows = {line.split()[0] for line in output.splitlines() if line.strip()}
    assert "engine-0" in rows and "trainer" not in rows


@pytest.mark.e2e
@pytest.mark.slow
def test_a_model_is_scored_by_an_engine(engine, tmp_path):
    rows = harness.prompts(tmp_path / "few.jsonl", count=3)
    flags = (
        f"--eval-prompt-data {rows} --rm-type random --eval-max-response-len 4 --n-samples-per-eval-prompt 2"
    )
    words = f"eval {engine.model} {engine.flags} {flags} --run-dir {tmp_path}/run"
    with harness.slimerl(tmp_path, words, engine.env) as command:
        command.finish()
    results = json.loads((tmp_path / "run/eval_results.json").read_text())
    titles, row = (line.split() for line in command.output.splitlines()[-2:])
    assert results["model"] == str(engine.model)
    assert titles[:4] == ["set", "reward", "pass@1", "pass@2"]
    assert row[:2] == ["few", f"{results['metrics']['eval/few']:.3f}"]


@pytest.mark.e2e
@pytest.mark.slow
def test_a_checkpoints_loss_equals_that_of_transformers(tmp_path):
    model = shutil.copytree(FIXTURES / "version_1/model", tmp_path / "model")
    tiny.tokenizer().save_pretrained(model)
    samples = load_dump(FIXTURES / "version_1/rollout_0.pt")
    with (tmp_path / "held.jsonl").open("w") as file:
        for sample in samples:
            mask = [0] * len(sample.prompt_tokens) + sample.loss_mask
            print(json.dumps({"input": {"tokens": sample.tokens, "loss_mask": mask}}), file=file)
            sample.rollout_log_probs = None  # the stored step had no importance weights
    flags = f"--hf-checkpoint {model} --loss-type sft_loss --eval-prompt-data {tmp_path}/held.jsonl"
    with harness.slimerl(tmp_path, f"eval {CHECKPOINT} {flags} --run-dir {tmp_path}/run") as command:
        command.finish()

    trained, _ = oracle.grpo(model, [samples])
    total = sum(oracle.log_probs(trained, sample)[0].sum().item() for sample in samples)
    tokens = sum(sample.effective_response_length for sample in samples)
    results = json.loads((tmp_path / "run/eval_results.json").read_text())
    assert results == {
        "model": str(CHECKPOINT / "iter_0000000"),
        "metrics": {"eval/held/loss": pytest.approx(-total / tokens, abs=1e-4), "eval/held/tokens": tokens},
    }
    assert f"  of {CHECKPOINT}/iter_0000000" in command.output
    assert not list(tmp_path.glob("run/.weights-*"))
