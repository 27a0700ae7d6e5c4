"""The --save folder survives a death at any moment, and says when it is damaged."""

import errno
import io
import itertools
import json
import os
from types import SimpleNamespace

import pytest

from slimerl.config.flags import parse
from slimerl.config.hardware import this_machine
from slimerl.config.hub import read_architecture
from slimerl.config.planner import make_plan
from slimerl.data import checkpoints
from slimerl.data.checkpoints import MANIFEST, TRACKER, Checkpoint, latest_folder, read_checkpoint
from slimerl.errors import UsageError
from slimerl.loops.start import find_start
from tests import tiny

OPERATIONS = {os: ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync", "open"), io: ("open",)}


def save(root, rollout_id, keep=1):
    folder = checkpoints.begin(root, rollout_id)
    (folder / "critic").mkdir()
    for name in (".metadata", "__0_0.distcp", "critic/.metadata"):
        (folder / name).write_text(f"weights {rollout_id}")
    checkpoints.commit(Checkpoint(folder, rollout_id, 2 * rollout_id, "run"), {"offset": rollout_id}, keep)


def loadable(root):
    """The id of the last checkpoint, once all of it is seen to belong to that id."""
    if not (folder := latest_folder(root)):
        return None
    found = read_checkpoint(folder)
    assert found.data_state() == {"offset": found.rollout_id} and found.steps == 2 * found.rollout_id
    assert (folder / "__0_0.distcp").read_text() == f"weights {found.rollout_id}"
    return found.rollout_id


class Killed(BaseException):
    pass


def fail_from(patch, first, error):
    """From that operation on the disk takes no more, so no clean-up can help. An opened file stays empty."""
    count = itertools.count()

    def failing(real):
        def call(*args, **kwargs):
            if (number := next(count)) < first:
                return real(*args, **kwargs)
            if number == first and real is real_open:
                real(*args, **kwargs).close()
            raise error

        return call

    real_open = io.open
    for module, names in OPERATIONS.items():
        for name in names:
            patch.setattr(module, name, failing(getattr(module, name)))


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
        assert {path.name for path in root.iterdir()} == {TRACKER, "rollout", f"iter_000000{again}"}
    assert len(outcomes) > 25 and [key for key, _ in itertools.groupby(outcomes)] == [before, 4]


def test_only_our_oldest_checkpoints_are_deleted(tmp_path):
    (tmp_path / "iter_0000000").mkdir()
    for rollout_id in (1, 2, 3):
        save(tmp_path, rollout_id, keep=2)
    assert sorted(path.name[-1] for path in tmp_path.glob("iter_*")) == ["0", "2", "3"]
    assert sorted(path.stem[-1] for path in tmp_path.glob("rollout/*")) == ["2", "3"]


@pytest.fixture
def start(tmp_path):
    model = tiny.config_only(tmp_path / "model")

    def find(flags, restarting=None):
        job = f"--hf-checkpoint {model} --device cpu --prompt-data p --num-rollout 9 --rollout-batch-size 1"
        config = parse(f"{job} {flags}".split())
        plan = make_plan(config, read_architecture(model), this_machine())
        return find_start(
            SimpleNamespace(config=config, plan=plan, hf_folder=model, num_rollout=9), restarting
        )

    return find


def test_a_missing_or_empty_folder_starts_afresh(start, tmp_path):
    (tmp_path / "empty").mkdir()
    checkpoints.begin(tmp_path / "unfinished", 0)
    for name in ("missing", "empty", "unfinished"):
        found = start(f"--load {tmp_path / name} --save {tmp_path / name}")
        assert (found.rollout_id, found.weights) == (0, {"policy": tmp_path / "model"})


def test_a_resume_takes_each_role_from_its_folder(start, tmp_path):
    save(root := tmp_path / "saved", 3)
    last = root / "iter_0000003"
    flags = f"--save {root} --advantage-estimator ppo --kl-coef 0.1"
    for found in (start(f"{flags} --load {root}"), start(f"{flags} --load {last}"), start(flags, start(""))):
        assert (found.rollout_id, found.run_id, found.resumed) == (4, "run", {"policy", "critic"})
        assert found.weights == {"policy": last, "critic": last / "critic", "reference": tmp_path / "model"}
    with pytest.raises(UsageError, match="already holds iter_0000003"):
        start(flags)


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
        (f"iter_0000003/{MANIFEST}", json.dumps({"format_version": 2}), "upgrade slimerl"),
        ("rollout/global_dataset_state_dict_3.pt", None, "damaged: cannot read"),
        ("rollout/global_dataset_state_dict_3.pt", "cut", "damaged: cannot read"),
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
