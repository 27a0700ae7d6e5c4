"""No credential is shown or stored, and a full disk is one message."""

import contextlib
import logging

import pytest

from slimerl.config.options import TrackingOptions
from slimerl.tracking import console
from slimerl.tracking.report import write_report
from slimerl.tracking.tracker import Tracker
from slimerl.types.credentials import MASK, masked
from slimerl.types.errors import SlimerlError

URL = "http://someone:PASS@host/score?api_key=KEY"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"at {URL}&v=2 it failed", "at http://*@host/score?api_key=*&v=* it failed"),
        ("https://TOKEN@host:8000", "https://*@host:8000"),
        ("'redis://u:p@ss/w:rd@host/0'", "'redis://*@host/0'"),
        ("http://host?KEY", "http://host?*"),
        ("Cannot POST /score?key=KEY", "Cannot POST /score?key=*"),
        *((text, text) for text in ("http://127.0.0.1:80/a@b", "rows.jsonl@[:5]", "did you mean --a/b?")),
    ],
)
def test_a_url_is_masked(text, shown):
    assert masked(text).replace(MASK, "*") == shown


def test_no_file_of_a_run_holds_a_credential(tmp_path, capsys):
    settings = {"rm_url": URL, "train_env_vars": {"A": "KEY"}, "sglang_ssl_keyfile_password": "PASS"}
    console.configure(tmp_path / "driver.log")
    with contextlib.closing(Tracker(TrackingOptions(), tmp_path, "id", settings)) as tracker:
        tracker.log({"rollout/step": 0, "rollout/raw_reward": 1})
        tracker.event("engine_restart", f"{URL} is gone", 0)
    logging.getLogger("slimerl").warning("asked %s", URL, exc_info=ValueError(URL))
    console.configure(None)
    write_report(tmp_path)
    texts = [
        capsys.readouterr().out,
        str(SlimerlError(URL)),
        *map(type(tmp_path).read_text, tmp_path.iterdir()),
    ]
    assert sum("host/score" in text for text in texts) == 6
    assert not any(secret in text for text in texts for secret in ("someone", "PASS", "KEY"))


def test_a_full_disk_under_the_run_folder_is_one_message(tmp_path, capsys):
    tracker = Tracker(TrackingOptions(), tmp_path, "id", {})
    for name in ("metrics.jsonl", "driver.log", ".slimerl.draft"):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).symlink_to("/dev/full")
    console.configure(tmp_path / "driver.log")
    logging.getLogger("slimerl").info("a line")
    console.configure(None)
    assert not capsys.readouterr().err
    with pytest.raises(
        SlimerlError, match=f"^cannot write {tmp_path}/metrics.jsonl: No space left on device$"
    ):
        tracker.log({"rollout/step": 0})
    with pytest.raises(SlimerlError, match=r"options\.json: No space left"):
        Tracker(TrackingOptions(), tmp_path, "id", {})
