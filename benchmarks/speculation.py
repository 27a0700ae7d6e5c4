"""Measures what speculation gains: with real weights, with random ones, and with recorded text."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import replayed_text, step, workloads
from benchmarks.workloads import GROUP_SIZE, GROUPS, RESULTS, lengths, read_metrics, write_rows
from slimerl.data.dumps import load_dump

REAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RECORDED = RESULTS / "long-answers"  # the dumps of the real model's rollouts
ROLLOUTS = {"off": 2, "auto": 3}  # the first of each is not timed, and `auto` records enough text for `long`
IN_FP8 = "--sglang-kv-cache-dtype fp8_e4m3 --fp8-format hybrid"
TASKS = (
    "Write a very long story of at least 2000 words, in ten chapters, about {}.",
    "Write a complete textbook chapter of 2000 words about {}, with ten sections, examples and exercises.",
    "Give me a list of 30 questions about {}, each with a detailed answer.",
    "Write a complete Python application about {} with ten classes, docstrings and unit tests.",
)
TOPICS = (
    *(
        "lighthouses",
        "the Roman empire",
        "dogs",
        "the climate",
        "space travel",
        "bread",
        "the heart",
        "chess",
    ),
    *("machine learning", "schools", "money", "revolutions", "gardens", "volcanoes", "jazz", "networks"),
    *("railways", "whales", "libraries", "elections", "bridges", "vaccines", "football", "maps"),
)


def long_answers() -> dict[str, Any]:
    """Generate long answers with real weights, without speculation and with it. MODEL may name a folder."""
    return {choice: _generate(choice) for choice in ROLLOUTS}


def _generate(choice: str) -> dict[str, float]:
    folder = Path(tempfile.mkdtemp(prefix="slimerl-speculation-"))
    write_rows(
        folder / "prompts.jsonl", [{"input": task.format(topic)} for topic in TOPICS for task in TASKS]
    )
    flags = (
        f"--hf-checkpoint {os.environ.get('MODEL', REAL_MODEL)} --prompt-data {folder}/prompts.jsonl "
        f"--apply-chat-template --rm-type random --debug-rollout-only --run-dir {folder} "
        f"--num-rollout {ROLLOUTS[choice]} --rollout-batch-size {GROUPS} --n-samples-per-prompt {GROUP_SIZE} "
        f"--rollout-max-response-len 2048 --speculate {choice} "
        f"--save-debug-rollout-data {RECORDED}/{choice}-{{rollout_id}}.pt"
    )
    subprocess.run([sys.executable, "train.py", *flags.split()], check=True)
    second = read_metrics(folder, "rollout/step")[1]
    mean_length = second["rollout/response_len/mean"]
    return {
        "length": mean_length,
        "tokens a second": GROUPS * GROUP_SIZE * mean_length / second["perf/rollout_time"],
        "tokens a pass": second.get("rollout/spec_accept_length", 1),
    }


def long_without() -> step.Results:
    """Time a step of `long` under --speculate off. The part `steps` times it under `auto`."""
    return _long_step("--speculate off", variables={})


def long_with_recorded_text() -> step.Results:
    """Time a step of `long` whose engine writes the text that `long_answers` recorded, in bf16 and in FP8."""
    folder = Path(tempfile.mkdtemp(prefix="slimerl-replayed-"))
    variables = replayed_text.variables_for(lengths("long"), _recorded_groups(), folder)
    return {
        "bf16": _long_step(replayed_text.FLAGS, variables),
        "fp8": _long_step(f"{replayed_text.FLAGS} {IN_FP8}", variables),
    }


def _long_step(flags: str, variables: dict[str, str]) -> step.Results:
    # The first step compiles flex attention for `agent`, and cuDNN's for `math`.
    groups = lengths("agent", GROUPS // 2, seed=1) + lengths("math", GROUPS // 2, seed=1) + lengths("long")
    run = step.train(
        workloads.model(), groups, f"--rollout-batch-size {GROUPS} --num-rollout 2 {flags}", variables
    )
    return step.figures(run.steps[1])


def _recorded_groups() -> list[replayed_text.RecordedGroup]:
    """Return the text of the rollouts under `auto`, and then of those under `off`, in case it runs out."""
    groups = []
    for dump in sorted(RECORDED.glob("*.pt")):
        for samples in itertools.batched(load_dump(dump), GROUP_SIZE):
            groups.append([sample.tokens[-sample.response_length :] for sample in samples])
    return groups
