"""The driver's cost of a rollout of 2,000 samples and of 20,000: `python -m benchmarks.host_scale`.

Each size runs in a fresh process, against a scripted engine in another: dispatch, rewards, metrics,
advantages, the split over 8 ranks, and pickling for them. Exits with status 1 if CPU time or memory grows
more than twelvefold.
"""

import argparse
import asyncio
import contextlib
import json
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from slimerl.backend import PassResult
from slimerl.loops.journal import Journal
from slimerl.loops.update import Update
from slimerl.tracking.tracker import Tracker
from tests import scripted_engine
from tests.rollout.stack import running, write_inputs

SIZES, GROUP, TOKENS = (2_000, 20_000), 8, 128
MOST_GROWTH = 12


class Ranks:
    """They take what real ones would, and answer at once."""

    async def run(self, method: str, role: str, step: Any, shares: list[list[Any]]) -> PassResult:
        for share in shares:
            pickle.dumps(share)
        sequences = [sequence for share in shares for batch in share for sequence in batch]
        outputs = {sequence.index: np.array(sequence.columns["rollout_log_probs"]) for sequence in sequences}
        return PassResult(outputs, {"tokens": 1, "attended": 1, "loss_tokens": 1})


def memory(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


async def measure(folder: Path, address: str, samples: int) -> dict[str, float]:
    flags = (
        f"--rollout-batch-size {samples // GROUP} --n-samples-per-prompt {GROUP} "
        f"--rollout-max-response-len {TOKENS} --actor-num-gpus-per-node 8"
    )
    async with running(folder, flags, [address]) as run:
        inputs = run.inputs
        with contextlib.closing(Tracker(inputs.config.tracking, folder / "run", "id", {})) as tracker:
            journal = Journal(inputs, tracker)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before, start = memory("VmRSS"), time.process_time()
            rollout = await run.manager.generate(0)
            journal.rollout(0, rollout, 1.0)
            generated = time.process_time()
            await Update(inputs.config, inputs.plan, inputs.args, Ranks(), journal.step, 0, 0).run(
                rollout.samples
            )
            end = time.process_time()
    assert len(rollout.samples) == samples
    peak = (memory("VmHWM") - before) / 2**20
    return {"rollout, s": generated - start, "update, s": end - generated, "CPU, s": end - start, "MiB": peak}


def in_this_process(samples: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name, scripted_engine.process() as address:
        folder = write_inputs(Path(name), rows=samples // GROUP)
        asyncio.run(measure(folder, address, GROUP))  # what is imported late is not the batch's cost
        return asyncio.run(measure(folder, address, samples))


def in_a_new_process(samples: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.host_scale", f"--samples={samples}"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--samples", type=int, help="measure only this size, in this process")
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    options = parser.parse_args()
    if options.samples:
        print(json.dumps(in_this_process(options.samples)))
        return 0
    runs = [[in_a_new_process(size) for size in SIZES] for _ in range(options.repeats)]
    growth = {}
    print(f"{'samples':<12}{SIZES[0]:>9}{SIZES[1]:>9}{'growth':>9}")
    for name in runs[0][0]:
        small, large = (median(run[size][name] for run in runs) for size in (0, 1))
        growth[name] = large / small
        print(f"{name:<12}{small:9.2f}{large:9.2f}{growth[name]:9.1f}")
    return 0 if max(growth["CPU, s"], growth["MiB"]) <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
