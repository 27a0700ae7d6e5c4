"""Measures every speed figure of one GPU: `python -m benchmarks.speed [PART...]`.

Each part has the card to itself. Its result is kept, and the table is made from all that are there.
The parts `peer` and `experts-peer` need slimerl[te], and `gsm8k`, `gsm8k-fp8` and `long-answers` need the
variable GSM8K.
"""

import argparse
import contextlib
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks import bare, decode, gsm8k, speculation, step, training
from benchmarks.workloads import RESULTS, lengths, model
from slimerl.plan.hardware import this_node
from testkit.own_process import in_own_process

FP8_CACHE = "--sglang-kv-cache-dtype fp8_e4m3"
FP8_TRAINING = "--fp8-format hybrid"

PARTS: dict[str, Callable[[], dict[str, Any]]] = {
    "gsm8k": gsm8k.whole_job,
    "gsm8k-fp8": lambda: gsm8k.whole_job(FP8_CACHE),
    "update": lambda: in_own_process(training.ours, model()),
    "peer": lambda: in_own_process(training.peer, model()),
    "fp8": lambda: in_own_process(training.in_fp8, model("qwen3-8B", 8)),
    "delta-net": lambda: in_own_process(training.with_sharing, model("qwen3.5-0.8B")),
    "delta-rule": lambda: in_own_process(training.delta_net, model("qwen3.5-0.8B")),
    "experts": lambda: in_own_process(training.experts, model("qwen3-30B-A3B", 4)),
    "experts-peer": lambda: in_own_process(training.experts_of_peer, model("qwen3-30B-A3B", 4)),
    "decode": lambda: in_own_process(decode.attention),
    "bare": bare.generation,
    "steps": step.whole_steps,
    "long-answers": speculation.long_answers,
    "long-without": speculation.long_without,
    "long-recorded": speculation.long_with_recorded_text,  # this and the next come after long-answers
    "long-recorded-fp8": lambda: speculation.long_with_recorded_text(f"{FP8_CACHE} {FP8_TRAINING}"),
    "first-start": step.first_start,
    "partial": step.partial_rollouts,
    "deterministic": step.cost_of_determinism,
    "lora": step.lora_steps,
}


def kept(part: str) -> Any:
    """Return the result of the part's last run. Raise FileNotFoundError if it has not run."""
    return json.loads((RESULTS / f"{part}.json").read_text())


def generation(workload: str) -> float:
    """Return how many times faster than bare SGLang we generate."""
    return kept("bare")[workload] / kept("steps")[workload]["rollout"]


def whole_step(workload: str) -> float:
    return kept("steps")[workload]["step"]


def gsm8k_points() -> float:
    """Return the points of accuracy that the example gained."""
    accuracy = kept("gsm8k")["accuracy"]
    return 100 * (accuracy[-1] - accuracy[0])


def points_lost_to_fp8() -> float:
    """Return by how many points the example's last accuracy is lower with the FP8 cache."""
    return 100 * (kept("gsm8k")["accuracy"][-1] - kept("gsm8k-fp8")["accuracy"][-1])


def update(workload: str) -> float:
    """Return how many times faster than the peer we update the policy."""
    return kept("peer")[workload]["seconds"] / kept("update")[workload]["seconds"]


def rate(workload: str) -> float:
    """Return the TFLOP/s over the whole update, with its packing and its optimizer step."""
    return kept("update")[workload]["tflop"] / kept("update")[workload]["seconds"]


def partial_rollouts() -> float:
    """Return the tokens trained each second with partial rollouts, over the same without them."""
    partial = kept("partial")
    with_them = sum(partial["tokens"]) / sum(each["step"] for each in partial["steps"])
    without = sum(sum(group.responses) for group in lengths("long")) / whole_step("long")
    return with_them / without


def gain(part: str, before: str, after: str) -> float:
    """Return how many times faster one of a part's two updates is."""
    return kept(part)[before]["seconds"] / kept(part)[after]["seconds"]


def long_answers(kind: str) -> float:
    """Return how many times faster real weights generate with speculation, for this kind of prompt."""
    runs = kept("long-answers")
    return runs["auto"][kind]["tokens a second"] / runs["off"][kind]["tokens a second"]


def shortest_answers() -> float:
    """Return the mean length of the answers to the kind of prompt that draws the shortest."""
    return min(figures["length"] for figures in kept("long-answers")["auto"].values())


def cost_of_unused_speculation() -> float:
    """Return how many times longer `long` generates under `auto` than under `off`."""
    return kept("steps")["long"]["rollout"] / kept("long-without")["rollout"]


def experts(workload: str) -> float:
    """Return how many times faster than the peer we update a model with experts."""
    return kept("experts-peer")[workload]["seconds"] / kept("experts")[workload]["seconds"]


def determinism(workload: str) -> float:
    """Return how many times longer a step takes with --deterministic."""
    steps = kept("deterministic")
    return steps["deterministic"][workload]["step"] / steps["plain"][workload]["step"]


def lora_sync() -> float:
    return statistics.median(each["update_weights"] for each in kept("lora")["steps"])


@dataclass(frozen=True)
class Row:
    """Describes one row of the table. Not every figure has a target."""

    title: str
    target: str
    measure: Callable[[], float]


ROWS = [
    Row("points of accuracy that the GSM8K example gains", "10", gsm8k_points),
    Row("a step of that job, in seconds", "4.8 on an H200", lambda: kept("gsm8k")["phases"]["step"]),
    Row("the share of its decode steps in a CUDA graph", "1", lambda: kept("gsm8k")["share in graphs"]),
    Row("points that it loses with the FP8 cache", "2 at most", points_lost_to_fp8),
    Row("a whole `agent` step, in seconds", "5.66 on an H200", lambda: whole_step("agent")),
    Row("a whole `math` step", "", lambda: whole_step("math")),
    Row("a whole `long` step", "43.4 on an H200", lambda: whole_step("long")),
    Row("the time of its generation, against --speculate off", "1.02 at most", cost_of_unused_speculation),
    Row("simulated: with recorded text", "34.1 on an H200", lambda: kept("long-recorded")["step"]),
    Row("simulated: the same in FP8", "28.9 on an H200", lambda: kept("long-recorded-fp8")["step"]),
    Row(
        "generation of long answers with real weights, against --speculate off: six problems",
        "1.35 times",
        lambda: long_answers("problems"),
    ),
    Row("the same for variations of a problem", "1.35 times", lambda: long_answers("variations")),
    Row("the same for prose", "1.35 times", lambda: long_answers("prose")),
    Row("the least of their mean lengths", "800 or more", shortest_answers),
    Row("trained tokens a second on `long` with partial rollouts, against without", "", partial_rollouts),
    Row("generation on `agent`, against bare SGLang", "1.8 times", lambda: generation("agent")),
    Row("the same with prompts of 4,096 tokens", "2.2 times", lambda: generation("agent-4096")),
    Row("generation on `math`", "1 times", lambda: generation("math")),
    Row("generation on `long`", "1 times", lambda: generation("long")),
    Row("update on `agent`, against the peer", "4.5 times", lambda: update("agent")),
    Row("update on `math`", "1.35 times", lambda: update("math")),
    Row("update on `long`", "1 times", lambda: update("long")),
    Row("update on `long`, default flags", "480 TFLOP/s", lambda: rate("long")),
    Row("update on `flat`", "535 TFLOP/s", lambda: rate("flat")),
    Row(
        "FP8 update against bf16, on eight layers of Qwen3-8B",
        "1.2 times",
        lambda: gain("fp8", "bf16", "fp8"),
    ),
    Row(
        "Qwen3.5's update on `agent`, shared or not",
        "3 times",
        lambda: gain("delta-net", "unshared", "shared"),
    ),
    Row(
        "Qwen3.5-0.8B's update on `math`, in seconds",
        "4.39 on an H200",
        lambda: kept("delta-rule")["math"]["seconds"],
    ),
    Row(
        "the same on two samples of 30,000 tokens",
        "4.73 on an H200",
        lambda: kept("delta-rule")["30,000"]["seconds"],
    ),
    Row(
        "update on `flat` of four layers of Qwen3-30B-A3B, against the peer",
        "1.15 times",
        lambda: experts("flat"),
    ),
    Row(
        "decode attention with the FP8 cache, against bf16",
        "1.6 times",
        lambda: kept("decode")["bf16"] / kept("decode")["fp8"],
    ),
    Row("time of a `math` step with --deterministic, against without", "", lambda: determinism("math")),
    Row("the same for `agent`", "", lambda: determinism("agent")),
    Row("weight sync", "under 0.1 s", lambda: kept("steps")["math"]["update_weights"]),
    Row("weight sync of Qwen3-8B's adapter", "under 0.1 s", lora_sync),
    Row("command to first generated token", "under 75 s", lambda: kept("partial")["start"]),
    Row("the same with top-p and no kernel compiled", "under 100 s", lambda: kept("first-start")["start"]),
]


def table() -> Iterator[str]:
    """Yield the lines of a Markdown table, without the rows whose parts have not run."""
    yield this_node().gpu_name
    yield ""
    yield "| measure | target | measured |"
    yield "|---|---|---|"
    for row in ROWS:
        with contextlib.suppress(FileNotFoundError):
            yield f"| {row.title} | {row.target} | {row.measure():.3g} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*PARTS], help="default: all")
    parts = parser.parse_args().parts or PARTS
    RESULTS.mkdir(parents=True, exist_ok=True)
    for part in parts:
        result = json.dumps(PARTS[part]())
        (RESULTS / f"{part}.json").write_text(result)
        print(part, result, flush=True)
    print(*table(), sep="\n")


if __name__ == "__main__":
    main()
