"""The --save folder survives a death at any moment, and says when it is damaged."""

import asyncio
import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from slimerl.checkpoint import folders
from slimerl.checkpoint.checkpointer import Checkpointer
from slimerl.checkpoint.folders import MANIFEST, TRACKER, Checkpoint, latest_folder, read_checkpoint
from slimerl.compat.flags import parse
from slimerl.config.hub import read_architecture
from slimerl.launch.start import find_start
from slimerl.plan.hardware import this_machine
from slimerl.tracking.stopwatch import Stopwatch
from slimerl.types.batch import Progress
from slimerl.types.errors import SlimerlError, UsageError
from slimerl.types.trainer import TrainerRank
from testkit import tiny
from testkit.plans import plan_of
from tests.checkpoint.crashes import Killed, fail_from

FIXTURES = Path(__file__).parents[1] / "fixtures"


def save(root, rollout_id, keep=1, spared=(), run_id="run", retain_interval=None, lora=None):
    folder = folders.begin(root, rollout_id)
    (folder / "critic").mkdir()
    for name in (".metadata", "__0_0.distcp", "critic/.metadata"):
        (folder / name).write_text(f"weights {rollout_id}")
    checkpoint = Checkpoint(folder, rollout_id, 2 * rollout_id, run_id, lora=lora)
    folders.commit(checkpoint, {"offset": rollout_id}, keep, spared, retain_interval)


def loadable(root):
    """The id of the last checkpoint, once all of it is seen to belong to that id."""
    if not (folder := latest_folder(root)):
        return None
    found = read_checkpoint(folder)
    assert found.data_state() == {"offset": found.rollout_id} and found.steps == 2 * found.rollout_id
    assert (folder / "__0_0.distcp").read_text() == f"weights {found.rollout_id}"
    return found.rollout_id


@pytest.mark.parametrize(
    ("before", "error"),
    [(None, Killed()), (3, Killed()), (3, OSError(errno.ENOSPC, "No space left on device"))],
)
def test_a_failure_at_any_operation_leaves_the_last_checkpoint(tmp_path, monkeypatch, before, error):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only slow, as the machine stays up
    outcomes = []
    for first in itertools.count():
        root = tmp_path / str(first)
        if before:
            save(root, before)
        with monkeypatch.context() as patch:
            fail_from(patch, first, error)
            try:
                save(root, 4)
            except type(error):
                pass
            else:
                break
        outcomes.append(loadable(root))
        again = 5 if outcomes[-1] == 4 else 4  # what the resumed run saves next
        save(root, again)
        assert loadable(root) == again
        assert {path.name for path in root.iterdir()} == {TRACKER, f"iter_000000{again}"}
    assert len(outcomes) > 25 and [key for key, _ in itertools.groupby(outcomes)] == [before, 4]


def test_only_our_oldest_checkpoints_are_deleted(tmp_path):
    (tmp_path / "iter_0000000").mkdir()
    for rollout_id in (1, 2, 3):
        save(tmp_path, rollout_id, keep=2)
    assert sorted(path.name[-1] for path in tmp_path.glob("iter_*")) == ["0", "2", "3"]


def test_a_retained_checkpoint_is_never_deleted(tmp_path):
    options = parse(["--hf-checkpoint", "m", "--save-retain-interval", "3"]).checkpoint
    for rollout_id in range(8):
        save(tmp_path, rollout_id, keep=options.latest_kept, retain_interval=3)
    assert sorted(path.name[-1] for path in tmp_path.glob("iter_*")) == ["2", "5", "7"]


def test_a_checkpoint_that_holds_a_users_file_or_the_reference_is_kept(tmp_path):
    save(tmp_path, 0)
    (tmp_path / "iter_0000000/notes.txt").touch()
    save(tmp_path, 1)
    save(tmp_path, 2, spared={tmp_path / "iter_0000001"})
    assert sorted(path.name[-1] for path in tmp_path.glob("iter_*")) == ["0", "1", "2"]


def test_another_runs_checkpoint_is_neither_cleared_away_nor_replaced(tmp_path):
    for rollout_id in (0, 2):
        save(tmp_path, rollout_id, keep=None, run_id="other")
    save(tmp_path, 1)
    with pytest.raises(SlimerlError, match="no save of this run wrote"):
        save(tmp_path, 2)
    assert [read_checkpoint(tmp_path / f"iter_000000{i}").run_id for i in (0, 2)] == ["other", "other"]


def test_a_link_to_an_old_checkpoint_goes_and_its_target_stays(tmp_path):
    save(root := tmp_path / "saved", 1)
    (root / "iter_0000001").rename(tmp_path / "other disk")
    for name in ("iter_0000001", "iter_0000000.old.incomplete"):
        (root / name).symlink_to(tmp_path / "other disk")
    assert loadable(root) == 1
    save(root, 2)
    assert {path.name for path in root.iterdir()} == {TRACKER, "iter_0000002"}
    assert loadable(tmp_path / "other disk") == 1


def test_one_checkpoint_is_whole_by_itself(start, tmp_path):
    save(tmp_path / "saved", 3)
    shutil.copytree(tmp_path / "saved/iter_0000003", tmp_path / "kept/best")
    shutil.rmtree(tmp_path / "saved")
    assert start(f"--load {tmp_path}/kept/best").checkpoint.data_state() == {"offset": 3}
    with pytest.raises(UsageError, match="is one checkpoint"):
        start(f"--load {tmp_path}/kept/best --save {tmp_path}/kept/best")


def test_version_1_loads_through_a_link_and_is_cleared_away_whole(start, tmp_path):
    root = shutil.copytree(FIXTURES / "version_1/checkpoint", tmp_path / "saved")
    (root / "iter_0000000").rename(tmp_path / "far")
    (root / "iter_0000000").symlink_to(tmp_path / "far")
    for folder in (root, root / "iter_0000000"):
        assert "random" in start(f"--load {folder} --save {root}").checkpoint.data_state()
    root = shutil.copytree(FIXTURES / "version_1/checkpoint", tmp_path / "plain")
    save(root, 1, run_id=read_checkpoint(latest_folder(root)).run_id)
    assert {path.name for path in root.rglob("*") if "iter_0000001" not in path.parts} == {TRACKER, "rollout"}


def test_a_folder_with_checkpoints_and_an_export_resumes(start, tmp_path):
    save(root := tiny.config_only(tmp_path / "all"), 3)
    assert start(f"--load {root} --save {root} --save-hf {root}").rollout_id == 4


def test_one_job_owns_a_folder_until_its_process_ends(tmp_path):
    code = "import sys, pathlib, slimerl.checkpoint.folders as c\nwith c.owning(pathlib.Path(sys.argv[1])):"
    command = [sys.executable, "-c", f"{code} print(flush=True); input()", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(UsageError, match=f"--save {tmp_path} is in use"), folders.owning(tmp_path):
            pass
        first.kill()
    with folders.owning(tmp_path):
        save(tmp_path, 0)
    assert loadable(tmp_path) == 0


def test_a_restart_waits_for_a_commit(tmp_path, monkeypatch):
    async def ranks(method, *args):
        if method is TrainerRank.save:
            (args[0] / ".metadata").touch()
        return [True]

    def slowly(*args, commit=folders.commit):
        committing.set()
        time.sleep(0.3)
        commit(*args)

    async def die_in_a_commit():
        config = parse(f"--hf-checkpoint m --save {tmp_path} --async-save --keep-last-checkpoints 1".split())
        trainer, pending = SimpleNamespace(all=ranks), SimpleNamespace(state=lambda _: {})
        saver = Checkpointer(config, trainer, pending, Progress(9, 3, 4), Stopwatch(), "run", set())
        await saver.save()
        await asyncio.to_thread(committing.wait)
        await saver.close()
        return latest_folder(tmp_path).name

    save(tmp_path, 1)
    committing = threading.Event()
    monkeypatch.setattr(folders, "commit", slowly)
    assert asyncio.run(die_in_a_commit()) == "iter_0000002"


@pytest.fixture
def start(tmp_path):
    model = tiny.config_only(tmp_path / "model")

    def find(flags, restarting=None):
        job = f"--hf-checkpoint {model} --device cpu --prompt-data p --num-rollout 9 --rollout-batch-size 1"
        config = parse(f"{job} --n-samples-per-prompt 2 {flags}".split())
        plan = plan_of(config, read_architecture(model), this_machine())
        return find_start(
            SimpleNamespace(
                config=config, plan=plan, hf_folder=model, num_rollout=9, prompts=None, criterion=None
            ),
            restarting,
        )

    return find


def test_a_missing_or_empty_folder_starts_afresh(start, tmp_path):
    (tmp_path / "empty").mkdir()
    folders.begin(tmp_path / "unfinished", 0)
    for name in ("missing", "empty", "unfinished"):
        found = start(f"--load {tmp_path / name} --save {tmp_path / name}")
        assert (found.rollout_id, found.weights) == (0, {"policy": tmp_path / "model"})


@pytest.mark.parametrize("name", ["checkpoint-500/model.safetensors", "pytorch_model.bin", "log.txt"])
def test_a_folder_of_anything_else_is_not_taken_for_an_empty_one(start, tmp_path, name):
    root = tmp_path / "other"
    (root / name).parent.mkdir(parents=True)
    (root / name).touch()
    with pytest.raises(UsageError, match=f"holds {name}, but is no checkpoint"):
        start(f"--load {root}")
    if name == "log.txt":  # of a first attempt, which died before it saved
        assert start(f"--load {root} --save {root}").rollout_id == 0
    else:
        with pytest.raises(UsageError, match=f"holds {name}, but is no checkpoint"):
            start(f"--load {root} --save {root}")


def test_a_resume_takes_each_role_from_its_folder(start, tmp_path):
    save(root := tmp_path / "saved", 3)
    last = root / "iter_0000003"
    flags = f"--save {root} --advantage-estimator ppo --kl-coef 0.1"
    for found in (start(f"{flags} --load {root}"), start(f"{flags} --load {last}"), start(flags, start(""))):
        assert (found.rollout_id, found.run_id, found.resumed) == (4, "run", {"policy", "critic"})
        assert found.weights == {"policy": last, "critic": last / "critic", "reference": tmp_path / "model"}
    with pytest.raises(UsageError, match="already holds iter_0000003"):
        start(flags)


def test_an_earlier_checkpoint_can_be_chosen(start, tmp_path):
    for rollout_id in (1, 3):
        save(tmp_path / "saved", rollout_id, keep=None)
    assert start(f"--load {tmp_path}/saved --ckpt-step 1").rollout_id == 2


def test_finetune_takes_only_the_weights_and_a_restart_still_resumes(start, tmp_path):
    save(tmp_path / "sft", 3)
    flags = f"--load {tmp_path}/sft --save {tmp_path}/rl --finetune --start-rollout-id 0"
    first = start(flags)
    assert (first.rollout_id, first.resumed) == (0, set())
    assert first.weights == {"policy": tmp_path / "sft/iter_0000003"}
    assert start(flags, first).rollout_id == 0
    save(tmp_path / "rl", 1, run_id=first.run_id)
    assert start(flags, first).rollout_id == 2


def test_no_load_optim_does_not_apply_to_what_the_run_saves(start, tmp_path):
    save(root := tmp_path / "saved", 3)
    flags = f"--load {root} --save {root} --no-load-optim --start-rollout-id 4"
    first = start(flags)
    assert first.fresh_optimizer and start(flags, first).fresh_optimizer
    save(root, 5)
    assert not start(flags, first).fresh_optimizer


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load {0}/saved --save {0}/saved --finetune", "Leave it out to resume"),
        ("--load {0}/adapter --finetune", "holds only an adapter"),
        ("--load {0}/saved --start-rollout-id 0", "resumes at rollout 4. .* add --finetune"),
        ("--load {0}/saved --start-rollout-id 2", "add --ckpt-step 1"),
        ("--start-rollout-id 2", "the run starts at 0"),
        ("--save {0}/new --save-interval 4 --save-retain-interval 6", "a multiple of --save-interval"),
    ],
)
def test_flags_that_contradict_the_start_are_refused(start, tmp_path, flags, message):
    save(tmp_path / "saved", 3)
    save(tmp_path / "adapter", 3, lora={"flags": "--lora-rank 4"})
    with pytest.raises(UsageError, match=message):
        start(flags.format(tmp_path))


@pytest.mark.parametrize("flags", ["--load saved --ckpt-step 2", "--load-debug-rollout-data {rollout_id}.pt"])
def test_what_an_earlier_job_writes_may_be_absent_only_in_a_dry_run(start, flags, caplog):
    with pytest.raises(UsageError, match="does not exist"):
        start(flags)
    assert start(f"{flags} --dry-run").rollout_id == 0 and "does not exist" in caplog.text


def test_an_adapter_and_a_whole_model_are_never_taken_for_each_other(start, tmp_path, caplog):
    save(whole := tmp_path / "whole", 3)
    flags = "--lora-rank 2 --lora-alpha 2 --lora-target-modules q_proj"
    folder, record = folders.begin(adapter := tmp_path / "adapter", 3), {"flags": flags, "base": "elsewhere"}
    (folder / ".metadata").touch()
    folders.commit(Checkpoint(folder, 3, 6, "run", lora=record), {}, None)
    found = start(f"--load {adapter} {flags}")
    assert (found.rollout_id, found.base) == (4, tmp_path / "model") and "cannot check that" in caplog.text
    for given, message in (
        (f"--load {whole} {flags}", "give it as --ref-load"),
        (f"--load {adapter}", f"resumes only with {flags}"),
        (f"--load {adapter} {flags} --lora-alpha 4", f"resumes only with {flags}"),
        (f"--ref-load {adapter}", "holds only an adapter"),
    ):
        with pytest.raises(UsageError, match=message):
            start(given)


@pytest.mark.parametrize("option", ["--load", "--ref-load"])
def test_slimes_folder_gives_its_weights_only(start, tmp_path, option):
    (folder := tmp_path / "slime" / "release").mkdir(parents=True)
    (folder / ".metadata").touch()
    (folder.parent / TRACKER).write_text("release\n")
    found = start(f"{option} {folder.parent}")
    assert (found.rollout_id, found.weights, found.resumed) == (0, {"policy": folder}, set())


def test_a_teacher_must_fit_the_layout_and_the_vocabulary(start, tmp_path):
    flags = f"--use-opd --opd-teacher-load {tmp_path / 'teacher'} --pipeline-model-parallel-size 2"
    for fields, message in (
        ({"num_hidden_layers": 3}, "--opd-teacher-load.* 3 layers"),
        ({"vocab_size": 9}, "vocab"),
    ):
        tiny.config_only(tmp_path / "teacher", **fields)
        with pytest.raises(UsageError, match=message):
            start(flags)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (TRACKER, "", "damaged"),
        (TRACKER, "9", "damaged: .* says '9'"),
        ("iter_0000003/.metadata", None, "damaged.*no .metadata"),
        ("iter_0000003/__0_0.distcp", None, "damaged: .*__0_0.distcp"),
        ("iter_0000003/critic/.metadata", "cut", "damaged: critic/.metadata has 3 bytes"),
        (f"iter_0000003/{MANIFEST}", None, "damaged: slimerl.json is missing"),
        (f"iter_0000003/{MANIFEST}", "{", "damaged"),
        (
            f"iter_0000003/{MANIFEST}",
            json.dumps({"format_version": folders.FORMAT_VERSION + 1}),
            "upgrade slimerl",
        ),
        ("iter_0000003/data_state.pt", None, "damaged: .*data_state.pt"),
        ("iter_0000003/data_state.pt", "cut", "damaged: data_state.pt has 3 bytes"),
    ],
)
def test_a_damaged_checkpoint_is_an_error(start, tmp_path, name, content, message):
    save(root := tmp_path / "saved", 3)
    (root / name).unlink()
    if content is not None:
        (root / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        start(f"--load {root}")
    if name != TRACKER:
        with pytest.raises(UsageError, match=r"damaged|upgrade"):
            start(f"--load {root / 'iter_0000003'}")


def test_a_file_is_not_taken_for_an_empty_folder(start, tmp_path):
    with pytest.raises(UsageError, match="is a file"):
        start(f"--load {tmp_path / 'model' / 'config.json'}")
