"""An export is whole or absent, replaces only an earlier one, and carries no key."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
from types import SimpleNamespace

import pytest

from slimerl.system import export_folder
from slimerl.types.errors import SlimerlError
from testkit import tiny
from tests.checkpoint.crashes import Killed, fail_from

pytestmark = pytest.mark.e2e  # imports Megatron


@pytest.fixture
def source(tmp_path):
    folder = tiny.config_only(tmp_path / "source")
    (folder / "tokenizer_config.json").write_text('{"chat_template": "new"}')
    return folder


def export(source, folder, value=1.0, files=2, size=4, end_token=None):
    import torch

    from slimerl_megatron import hugging_face

    model = SimpleNamespace(untrained=(), implied_fields={})
    plan = SimpleNamespace(dtype="float32", model=model, trainer=None)
    setup = SimpleNamespace(plan=plan, hf_folder=source, end_token=end_token, chat_template=None)
    with export_folder.replacing(folder) as staging:
        written = {staging / str(i): [(f"w{i}", (size,), "float32")] for i in range(files)}
        for path in written:
            hugging_face.write_tensors({f"w{path.name}": torch.full((size,), value)}, path, folder)
        hugging_face.complete(written, {}, setup, staging, folder)


def names(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith(".slimerl-")}


def values(folder):
    from testkit.oracle import tensors

    return sorted(float(tensor[0]) for tensor in tensors(folder).values())


@pytest.mark.parametrize("digests", [True, False])
def test_nothing_of_an_earlier_export_is_left_and_all_else_is(source, tmp_path, digests):
    (source / "chat_template.jinja").write_text("old")
    export(source, folder := tmp_path / "export")
    (source / "chat_template.jinja").unlink()
    if not digests:
        manifest = folder / ".slimerl-export.json"
        manifest.write_text(json.dumps({"files": json.loads(manifest.read_text())["files"]}))
    users = {"model_best.safetensors", "README.md", "tokens_seen.txt"}
    for name in users:
        (folder / name).touch()
    export(source, folder, files=1)
    assert names(folder) == {"model.safetensors", "config.json", "tokenizer_config.json", *users}


@pytest.mark.parametrize("over_an_export", [False, True])
def test_a_model_that_no_export_wrote_is_left_alone(source, tiny_model, tmp_path, over_an_export):
    folder = tmp_path / "theirs"
    if over_an_export:
        export(tiny_model(), folder, files=1)
    shutil.copytree(tiny_model(), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config, indent=2))  # as an export writes it
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SlimerlError, match=r"no export wrote its .*config\.json.*model\.safetensors"):
        export(source, folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_the_umask_decides_who_can_read_the_weights(source, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        export(source, tmp_path / "export")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "export").glob("*.safetensors")} == {mode}


def test_no_key_is_exported(source, tmp_path):
    for name in ("hf_token.txt", "token", "tokenizer_api_key.json", "tokenizer.model", "merges.txt"):
        (source / name).write_text("hf_SECRET" if "." not in name or "_" in name else "pieces")
    (source / "tokenizer_config.json").write_text('{"token": "hf_SECRET", "chat_template": "new"}')
    export(source, folder := tmp_path / "export", files=1)
    assert {"tokenizer.model", "merges.txt"} < names(folder)
    assert not any(b"SECRET" in path.read_bytes() for path in folder.iterdir())
    assert json.loads((folder / "tokenizer_config.json").read_text()) == {"chat_template": "new"}


@pytest.mark.parametrize(("before", "after"), [(None, [7, 2]), (3, [7, 3]), ([3, 7], [3, 7])])
def test_an_export_stops_at_the_token_that_was_trained(source, tmp_path, before, after):
    if before:
        (source / "generation_config.json").write_text(json.dumps({"eos_token_id": before}))
    export(source, tmp_path / "export", end_token=7)
    assert json.loads((tmp_path / "export/generation_config.json").read_text())["eos_token_id"] == after


def test_a_kill_at_any_operation_leaves_one_export_or_none(source, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    outcomes = []
    for first in itertools.count():
        export(source, folder := tmp_path / str(first), 1.0)
        with monkeypatch.context() as patch:
            fail_from(patch, first, Killed())
            try:
                export(source, folder, 2.0)
            except Killed:
                pass
            else:
                break
        outcomes.append(values(folder) if (folder / "config.json").exists() else None)
        export(source, folder, 3.0, files=1)
        assert values(folder) == [3] and len(names(folder)) == 3
    assert [key for key, _ in itertools.groupby(outcomes)] == [[1, 1], None, [2, 2]]


def test_a_disk_that_takes_no_more_is_one_message_and_keeps_the_last_export(source, tmp_path):
    export(source, folder := tmp_path / "export")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(SlimerlError, match=f"cannot write {folder}: .*{os.strerror(errno.EFBIG)}"):
            export(source, folder, 2.0, size=2**21)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert values(folder) == [1, 1] and len(names(folder)) == 5
