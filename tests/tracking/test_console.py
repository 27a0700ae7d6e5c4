import re
import subprocess
import sys

from slimerl.tracking.console import printable, step_line

PROGRAM = """
import logging, sys, warnings
from pathlib import Path
from slimerl.tracking.console import configure

configure(None)
logging.getLogger("library").warning("early noise")
configure(Path(sys.argv[1]))
log = logging.getLogger("slimerl.loops")
log.debug("detail")
log.info("said %s", "\\x1b[2J")
log.warning("careful")
logging.getLogger("library").info("chatter")
logging.getLogger("library").warning("noise")
warnings.warn("deprecated")
assert not {"torch", "rich", "numpy"} & set(sys.modules)
"""


def test_the_console_gets_our_lines_once_and_the_file_also_gets_the_libraries(tmp_path):
    file = tmp_path / "logs" / "driver.log"
    result = subprocess.run([sys.executable, "-c", PROGRAM, file], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("said \\x1b[2J\nwarning: careful\n", "")
    log = file.read_text()
    assert re.search(r"^\d{4}-\d\d-\d\d \d\d:.* WARNING slimerl.loops: careful$", log, re.MULTILINE)
    assert [log.count(word) for word in ("detail", "noise", "deprecated", "chatter", "\x1b")] == [
        1,
        1,
        1,
        0,
        0,
    ]


def test_step_line_shows_what_is_there():
    metrics = {
        "rollout/raw_reward": 0.625,
        "rollout/response_len/mean": 412.3,
        "train/loss": 0.0132,
        "train/grad_norm": 0.4183,
        "train/train_rollout_logprob_abs_diff": 0.0121,
        "perf/step_time": 41.26,
        "train/ppo_kl": 1.0,
    }
    full = "step  12/100  reward 0.625  length 412  loss 0.0132  grad 0.418  gap 1.2e-02  41.3s"
    assert step_line(11, 100, metrics) == full
    assert (
        step_line(0, 2, {"train/loss": 0.0, "train/grad_norm": float("nan")}) == "step 1/2  loss 0  grad nan"
    )


def test_printable_escapes_controls_and_keeps_text():
    assert printable("a\x1b]0;x\x07\r\x9b\u202e\ud800") == r"a\x1b]0;x\x07\r\x9b\u202e\ud800"
    assert printable("naïve 数学 🙂\n\t\\boxed{1}") == "naïve 数学 🙂\n\t\\boxed{1}"
