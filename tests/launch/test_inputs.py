"""What a dry run finds, as a run would before it starts anything."""

import importlib.metadata
import json
import logging
import re
import shutil

import pandas
import pytest

import slimerl
from slimerl import UsageError, cli
from slimerl.compat.flags import parse
from slimerl.data.dumps import save_dump
from testkit import oracle, tiny
from testkit.plans import inputs_of

HOOKS = """
import sys
async def later(rollout_id, args, samples, metrics, seconds): ...
"""


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.config_only("model")
    (tmp_path / "rows.jsonl").write_text('{"input": "a", "label": "1"}\n')
    job = "--hf-checkpoint model --prompt-data rows.jsonl --rm-type random"
    job += " --num-rollout 2 --rollout-batch-size 2 --n-samples-per-prompt 2"
    return lambda flags="", **options: slimerl.train(f"{job} --dry-run {flags}".split(), **options)


@pytest.mark.parametrize(
    ("flags", "files", "message"),
    [
        ("--prompt-data absent.jsonl", {}, "cannot read absent.jsonl"),
        ("--custom-rm-path absent.py:f", {}, "absent.py:f cannot be loaded"),
        ("--reward mine.py", {"mine.py": ""}, "add the function's name, as in mine.py:NAME"),
        ("--reward mine.py:f", {"mine.py": "import os\ndef g(s): ..."}, "mine.py has no 'f'; it defines g$"),
        ("--custom-rm-path quits.py:f", {"quits.py": "raise SystemExit(0)"}, "cannot be loaded: SystemExit"),
        ("--custom-rollout-log-function-path h.py:later", {"h.py": HOOKS}, "never awaited"),
        ("--input-key question", {}, "no value for --input-key"),
        ("--eval-prompt-data few absent.jsonl", {}, "cannot read absent.jsonl"),
        (
            "--eval-config e.yaml",
            {"e.yaml": "datasets: {a: {path: rows.jsonl, rm_type: ifbench}}"},
            "ifbench",
        ),
        (
            "--eval-config e.yaml",
            {"e.yaml": "datasets: {a: {path: rows.jsonl, rm_type: f1}}"},
            "needs labels",
        ),
        ("--eval-prompt-data a rows.jsonl --eval-max-context-len 999", {}, "above the model's 512"),
        ("", {"rows.jsonl": '{"input": "a", "metadata": {"rm_type": "maths"}}'}, "did you mean math"),
        ("--rm-type remote_rm", {}, "needs an --rm-url"),
        ("--ref-load model/config.json", {}, "config.json"),
        ("--config c.yaml", {"c.yaml": "use_kl_los: false"}, "did you mean --use-kl-loss"),
        ("--config c.yaml", {"c.yaml": "use_kl_los: null"}, "did you mean --use-kl-loss"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dry_run_names_what_is_wrong(dry_run, tmp_path, flags, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        dry_run(flags)


def test_a_dry_run_writes_nothing_and_renders_prompts_if_it_can(dry_run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "slimerl")
    assert dry_run("--save ckpt --save-hf export --run-dir run") is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "rows.jsonl"]
    assert "has no tokenizer" in caplog.text
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ raise_exception('never') }}"
    tokenizer.save_pretrained("model")
    with pytest.raises(UsageError, match=r"line 1: .*never"):
        dry_run("--apply-chat-template")


@pytest.mark.parametrize("file", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_a_forgotten_label_key_is_pointed_out(dry_run, tmp_path, caplog, file):
    table = pandas.DataFrame([{"input": "a", "answer": "1"}])
    table.to_json("rows.jsonl", orient="records", lines=True)
    table.to_parquet("rows.parquet")
    table.to_csv("rows.csv", index=False)
    (tmp_path / "mine.py").write_text("def score(sample): return sample.response == sample.label")
    job = f"--prompt-data {file} --reward mine.py:score"

    dry_run(f"{job} --label-key answer")
    dry_run(f"{job} --input-key answer")
    assert "no label" not in caplog.text
    dry_run(job)
    assert "--prompt-data has the column 'answer', but its samples get no label" in caplog.text
    assert "name the column with --label-key" in caplog.text


def test_an_unknown_keyword_is_refused_whatever_its_value(dry_run):
    assert dry_run(use_kl_loss=False, save=None, balance_data=False, swiglu=False, no_colocate=False) is None
    for value in (True, False, None):
        with pytest.raises(UsageError, match="unknown flag --use-kl-los"):
            dry_run(use_kl_los=value)


@pytest.mark.e2e
def test_an_unknown_server_flag_is_refused_whatever_its_value(dry_run):
    with pytest.raises(UsageError, match="did you mean --sglang-disable-radix-cache"):
        dry_run(sglang_enable_metrics=False, sglang_disable_radix_cach=False)


def test_every_path_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    names = [
        "hf_checkpoint",
        "ref_load",
        "opd_teacher_load",
        "save",
        "load",
        "save_hf",
        "run_dir",
        "wandb_dir",
        "eval_config",
        "update_weight_disk_dir",
        "save_debug_rollout_data",
        "load_debug_rollout_data",
    ]
    (tmp_path / "job.yaml").write_text(json.dumps({name: f"~/{name}" for name in names}))
    options = parse(["--config=~/job.yaml"]).flat()
    assert [options[name] for name in names] == [f"{tmp_path}/{name}" for name in names]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load round0 --save-hf round0", "--save-hf would overwrite --load"),
        ("--load round0 --save-hf link", "--save-hf would overwrite --load"),
        ("--hf-checkpoint round0 --save-hf round{rollout_id}", "--save-hf would overwrite --hf-checkpoint"),
        ("--ref-load round0 --save-hf ./round{rollout_id}/", "--save-hf would overwrite --ref-load"),
        ("--save-hf round0", "holds config.json, which no export of slimerl wrote"),
        ("--run-dir notes", "holds metrics.jsonl, which no run of slimerl wrote"),
        ("--num-rollout 1 --save-debug-rollout-data rows.jsonl", "would overwrite --prompt-data"),
        (
            "--load-debug-rollout-data d{rollout_id} --save-debug-rollout-data ./d{rollout_id}",
            "would overwrite --load-debug-rollout-data",
        ),
        (
            "--hf-checkpoint weight_v000001 --update-weight-transport disk --update-weight-disk-dir .",
            "--update-weight-disk-dir would overwrite --hf-checkpoint",
        ),
    ],
)
def test_a_run_that_would_destroy_what_it_did_not_write_is_refused(dry_run, tmp_path, flags, message):
    for copy in ("round0", "weight_v000001"):
        shutil.copytree("model", copy)
    (tmp_path / "link").symlink_to("round0")
    (tmp_path / "notes").mkdir()
    for name in ("notes/metrics.jsonl", "d0", "d1"):
        (tmp_path / name).write_text("the user's")
    with pytest.raises(UsageError, match=message):
        dry_run(flags)


def test_a_pattern_is_judged_by_the_rollouts_of_this_run(dry_run, tmp_path):
    shutil.copytree("model", "round7")
    (tmp_path / "round1").mkdir()
    (tmp_path / "round1/model_best.safetensors").touch()
    assert dry_run("--hf-checkpoint round7 --save-hf round{rollout_id}") is None


def test_a_replays_decay_spans_the_steps_that_its_dumps_fill(tmp_path):
    for rollout_id in range(2):
        save_dump(f"{tmp_path}/{{rollout_id}}.pt", rollout_id, oracle.rollout(rollout_id))
    config = parse(
        f"--hf-checkpoint {tiny.config_only(tmp_path)} "
        f"--load-debug-rollout-data {tmp_path}/{{rollout_id}}.pt "
        "--num-rollout 2 --global-batch-size 4 --lr-decay-style linear".split()
    )
    assert inputs_of(config).total_steps == 8


def test_the_command_runs_from_a_checkout_that_is_not_installed(monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **unused: iter(()))
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert re.fullmatch(r"slimerl \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_a_file_of_options_without_its_flag_gets_a_hint():
    with pytest.raises(UsageError, match=r"did you mean --config job\.yaml"):
        parse(["job.yaml"])


def test_the_command_alone_lists_its_subcommands(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    printed = capsys.readouterr().out
    assert [name for name in cli.COMMANDS if name not in printed] == []
