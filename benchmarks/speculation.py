"""Measures what speculation gains: with real weights, with random ones, and with recorded text."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks import long_prompts, replayed_text, step, workloads
from benchmarks.workloads import GROUP_SIZE, GROUPS, RESULTS, lengths, read_metrics, write_rows
from slimerl.data.dumps import load_dump

REAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RECORDED = RESULTS / "long-answers"  # the dumps of the real model's rollouts
# The kind of prompt of each rollout. The first is not timed.
ROLLOUTS = ("problems", "problems", "problems", "variations", "variations", "prose")
REPLAYED_ROLLOUTS = 5  # those that reason


def long_answers() -> dict[str, Any]:
    """Generate long answers with real weights, without speculation and with it. MODEL may name a folder."""
    return {choice: _generate(choice) for choice in ("off", "auto")}


def _generate(choice: str) -> dict[str, dict[str, float]]:
    """Return the figures of each kind of prompt."""
    folder = Path(tempfile.mkdtemp(prefix="slimerl-speculation-"))
    prompts = long_prompts.by_kind()
    rows = [{"input": next(prompts[kind])} for kind in ROLLOUTS for _ in range(GROUPS)]
    write_rows(folder / "prompts.jsonl", rows)
    flags = (
        f"--hf-checkpoint {os.environ.get('MODEL', REAL_MODEL)} --prompt-data {folder}/prompts.jsonl "
        f"--apply-chat-template --rm-type random --debug-rollout-only --run-dir {folder} "
        f"--num-rollout {len(ROLLOUTS)} --rollout-batch-size {GROUPS} --n-samples-per-prompt {GROUP_SIZE} "
        f"--rollout-max-response-len 2048 --speculate {choice} "
        f"--save-debug-rollout-data {RECORDED}/{choice}-{{rollout_id}}.pt"
    )
    subprocess.run([sys.executable, "train.py", *flags.split()], check=True)
    timed = defaultdict(list)
    for kind, metrics in zip(ROLLOUTS[1:], read_metrics(folder, "rollout/step")[1:], strict=True):
        timed[kind].append(metrics)
    return {kind: _figures(rollouts) for kind, rollouts in timed.items()}


def _figures(rollouts: list[dict[str, float]]) -> dict[str, float]:
    length = mean(rollout["rollout/response_len/mean"] for rollout in rollouts)
    seconds = mean(rollout["perf/rollout_time"] for rollout in rollouts)
    return {
        "length": length,
        "tokens a second": GROUPS * GROUP_SIZE * length / seconds,
        "tokens a pass": mean(rollout.get("rollout/spec_accept_length", 1) for rollout in rollouts),
    }


def long_without() -> step.Results:
    """Time a step of `long` under --speculate off. The part `steps` times it under `auto`."""
    return _long_step("--speculate off", variables={})


def long_with_recorded_text(flags: str = "") -> step.Results:
    """Time a step of `long` whose engine writes the text that `long_answers` recorded."""
    folder = Path(tempfile.mkdtemp(prefix="slimerl-replayed-"))
    variables = replayed_text.variables_for(lengths("long"), _recorded_groups(), folder)
    return _long_step(f"{replayed_text.FLAGS} {flags}", variables)


def _long_step(flags: str, variables: dict[str, str]) -> step.Results:
    # The first step compiles flex attention for `agent`, and cuDNN's for `math`. With this seed, none of its
    # requests has the lengths of one of `long`, whose text it would take.
    groups = lengths("agent", GROUPS // 2, seed=2) + lengths("math", GROUPS // 2, seed=2) + lengths("long")
    run = step.train(
        workloads.model(), groups, f"--rollout-batch-size {GROUPS} --num-rollout 2 {flags}", variables
    )
    return step.figures(run.steps[1])


def _recorded_groups() -> list[replayed_text.RecordedGroup]:
    """Return the reasoning that the model wrote under `auto`, in its order."""
    groups = []
    for rollout_id in range(REPLAYED_ROLLOUTS):
        for samples in itertools.batched(load_dump(RECORDED / f"auto-{rollout_id}.pt"), GROUP_SIZE):
            groups.append([sample.tokens[-sample.response_length :] for sample in samples])
    return groups
