"""Compares the planner's estimates with measurements: `python -m benchmarks.estimates PART`.

`measure` runs five short jobs on a GPU. `recorded` takes the figures of docs/performance.md, and `search`
times the search on large clusters; those two need no GPU.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import dataclass

from benchmarks import step, workloads
from benchmarks.workloads import GROUP_SIZE, GROUPS, GroupLengths, lengths
from slimerl.compat.flags import parse
from slimerl.launch.list_layouts import search_of
from slimerl.plan.cost.step import StepEstimate, estimate_step
from slimerl.plan.search import Search
from testkit import released

TOLERANCE = 0.25
STEPS = 2  # of a measured job; the first compiles


@dataclass(frozen=True, kw_only=True)
class Job:
    """Describes a colocated job on one GPU, with random weights of a released model's shape."""

    model: str
    workload: str
    groups: int = GROUPS
    layers: int | None = None
    flags: str = ""

    @property
    def title(self) -> str:
        layers = f", {self.layers} layers" if self.layers else ""
        flags = f", `{self.flags}`" if self.flags else ""
        return f"{self.model}{layers}, {self.groups} groups of `{self.workload}`{flags}"

    @property
    def lengths(self) -> list[GroupLengths]:
        return lengths(self.workload, self.groups)


@dataclass(frozen=True, kw_only=True)
class Seconds:
    """Holds what was measured of a step."""

    step: float
    generation: float
    training: float


# Each job has what was recorded of it on an H200.
FITTED = {  # most of the estimate's constants were fitted to these jobs
    Job(model="qwen3-1.7B", workload="agent"): Seconds(step=5.65, generation=2.34, training=2.99),
    Job(model="qwen3-1.7B", workload="agent-4096"): Seconds(step=8.24, generation=3.28, training=4.69),
    Job(model="qwen3-1.7B", workload="math"): Seconds(step=10.05, generation=5.15, training=4.56),
    Job(model="qwen3-1.7B", workload="long"): Seconds(step=43.11, generation=32.38, training=10.42),
}
CHECKED = {
    Job(model="qwen3-0.6B", workload="math", groups=16): Seconds(step=4.12, generation=2.75, training=1.13),
    Job(model="qwen3-0.6B", workload="long", groups=4, flags="--recompute-granularity full"): Seconds(
        step=9.15, generation=8.07, training=0.87
    ),
    Job(model="qwen3-1.7B", workload="agent", groups=16, flags="--use-kl-loss --kl-loss-coef 0.01"): Seconds(
        step=3.70, generation=1.38, training=2.04
    ),
    Job(model="qwen3-8B", workload="agent", groups=8, layers=12, flags="--lora-rank 32"): Seconds(
        step=2.51, generation=1.33, training=0.89
    ),
    Job(model="qwen3-30B-A3B", workload="math", groups=16, layers=2): Seconds(
        step=2.91, generation=2.05, training=0.59
    ),
}
MEASURED = [*CHECKED]
RECORDED = [
    *(("h200", job, seconds) for job, seconds in (FITTED | CHECKED).items()),
    (
        "h100",
        Job(model="qwen3-8B", workload="agent", groups=4, flags="--lora-rank 32"),
        Seconds(step=5.12, generation=3.58, training=1.24),
    ),
]
LARGE = "--gpu h200 --actor-num-gpus-per-node 8 --rollout-max-response-len 16384 --n-samples-per-prompt 8"


def search_for(model: str, flags: str, layers: int | None = None, asynchronous: bool = False) -> Search:
    overrides = {"num_hidden_layers": layers} if layers else {}
    with tempfile.TemporaryDirectory() as folder:
        released.config_only(folder, model, **overrides)
        return search_of(parse(f"--hf-checkpoint {folder} {flags}".split()), asynchronous)


def estimate(job: Job, card: str | None) -> StepEstimate:
    """Estimate a step from what a user would know: the mean and the longest of its lengths."""
    prompts = [group.prompt for group in job.lengths]
    responses = [length for group in job.lengths for length in group.responses]
    flags = (
        f"--colocate --actor-num-gpus-per-node 1 --rollout-batch-size {job.groups} "
        f"--n-samples-per-prompt {GROUP_SIZE} --rollout-max-prompt-len {max(prompts)} "
        f"--rollout-max-response-len {max(responses)} --mean-prompt-len {statistics.mean(prompts):.0f} "
        f"--mean-response-len {statistics.mean(responses):.0f} {job.flags}"
    )
    search = search_for(job.model, f"{flags} --gpu {card}" if card else flags, job.layers)
    return estimate_step(search.config, search.plan(search.config), search.machine, asynchronous=False)


def measure(job: Job) -> Seconds:
    """Run the job through train.py. Every step has the same lengths, and other prompts."""
    flags = f"--rollout-batch-size {job.groups} --num-rollout {STEPS} {job.flags}"
    run = step.train(workloads.model(job.model, job.layers), job.lengths * STEPS, flags)
    figures = step.figures(run.steps[-1])
    return Seconds(step=figures["step"], generation=figures["rollout"], training=figures["train"])


def print_header() -> None:
    print("| job | step | estimate | error | generation | estimate | training | estimate |")
    print("|---|---|---|---|---|---|---|---|")


def compare(job: Job, measured: Seconds, estimated: StepEstimate) -> bool:
    """Print a row, and tell whether the estimate of the step is within the tolerance."""
    error = estimated.step / measured.step - 1
    steps = [measured.step, estimated.step]
    parts = [measured.generation, estimated.generation, measured.training, estimated.training]
    cells = [job.title, *map(_cell, steps), f"{error:+.0%}", *map(_cell, parts)]
    print("|", " | ".join(cells), "|", flush=True)
    return abs(error) <= TOLERANCE


def _cell(seconds: float) -> str:
    return f"{seconds:.2f} s"


def time_the_search() -> None:
    for nodes in (64, 512):
        for asynchronous in (False, True):
            flags = f"{LARGE} --actor-num-nodes {nodes} --rollout-batch-size {4 * nodes}"
            start = time.process_time()
            search_for("qwen3-235B-A22B", flags, asynchronous=asynchronous).layouts()
            loop = "asynchronous" if asynchronous else "colocated"
            print(
                f"Qwen3-235B-A22B on {8 * nodes} GPUs, {loop}: {time.process_time() - start:.1f} CPU seconds"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["measure", "recorded", "search"])
    parser.add_argument(
        "jobs", nargs="*", type=int, choices=range(len(MEASURED)), help="of `measure`; default: all"
    )
    args = parser.parse_args()
    if args.part == "search":
        time_the_search()
        return
    if args.part == "recorded":
        rows = [(job, seconds, estimate(job, card)) for card, job, seconds in RECORDED]
    else:
        rows = []
        for job in [MEASURED[index] for index in args.jobs] or MEASURED:
            rows.append((job, measure(job), estimate(job, card=None)))
            compare(*rows[-1])  # at once, in case a later job fails
    print_header()
    within = [compare(*row) for row in rows]
    print(f"{sum(within)} of {len(within)} steps are estimated within {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
