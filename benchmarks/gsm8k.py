"""Runs examples/gsm8k/run.sh, and measures it: `python -m benchmarks.speed gsm8k`.

The variable GSM8K must name the data's folder, as the example's README says.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.workloads import ROOT, read_metrics

EXAMPLE = ROOT / "examples/gsm8k/run.sh"
PHASES = ("step", "rollout", "train", "update_weights")
LOGGED_DECODE_STEP = re.compile(r"Decode batch.*#running-req: (\d+).*cuda graph: (True|False)")


@dataclass(frozen=True, kw_only=True)
class DecodeStep:
    """Holds what an engine logged of one decode step."""

    requests: int
    in_graph: bool


def whole_job(flags: str = "") -> dict[str, Any]:
    """Run the example in a new folder with these further flags, and return its curve and its times."""
    folder = Path(tempfile.mkdtemp(prefix="slimerl-gsm8k-"))
    variables = os.environ | {"OUT": str(folder), "PYTHON": sys.executable}
    start = time.monotonic()
    subprocess.run([EXAMPLE, *flags.split()], env=variables, check=True)
    return {"seconds": time.monotonic() - start} | read_run(folder)


def read_run(folder: Path) -> dict[str, Any]:
    """Return what a run of the example logged. A phase's time is its median after the first step."""
    rollouts = read_metrics(folder, "rollout/step")
    evaluations = read_metrics(folder, "eval/step")
    decode_steps = logged_decode_steps(folder)
    return {
        "accuracy": [evaluation["eval/gsm8k"] for evaluation in evaluations],
        "rewards": [rollout["rollout/raw_reward"] for rollout in rollouts],
        "phases": {phase: _median_seconds(rollouts[1:], phase) for phase in PHASES},
        "largest decode step": max(step.requests for step in decode_steps),
        "share in graphs": statistics.mean(step.in_graph for step in decode_steps),
    }


def logged_decode_steps(folder: Path) -> list[DecodeStep]:
    """Return the decode steps that a run's engines logged."""
    text = "".join(log.read_text() for log in folder.rglob("engine-*.log"))
    return [
        DecodeStep(requests=int(requests), in_graph=in_graph == "True")
        for requests, in_graph in LOGGED_DECODE_STEP.findall(text)
    ]


def _median_seconds(rollouts: list[dict[str, float]], phase: str) -> float:
    name = f"perf/{phase}_time"
    return statistics.median(rollout[name] for rollout in rollouts if name in rollout)
