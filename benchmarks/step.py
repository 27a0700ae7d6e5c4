"""A whole colocated `math` step on one GPU, through train.py: `python -m benchmarks.step [FLAGS]`.

After each step, the same server gets the same requests bare, as one batch.
"""

import asyncio
import json
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import MODEL
from slimerl import Episode, Sample
from slimerl.rollout.context import CONTEXT

WARM_STEPS = 1
FLAGS = (
    f"--colocate --actor-num-gpus-per-node 1 --rollout-batch-size {workloads.GROUPS} "
    f"--n-samples-per-prompt {workloads.GROUP_SIZE} --num-rollout 4 --rollout-max-context-len 2048 "
    "--metadata-key lengths --custom-generate-function-path benchmarks.step.generate "
    "--eval-function-path benchmarks.step.bare --eval-interval 2 --skip-eval-before-train"
)


async def generate(args: Any, sample: Sample, sampling: dict[str, Any]) -> Sample:
    place = (sample.index or 0) % args.n_samples_per_prompt
    await Episode(sample, sampling).generate(
        max_new_tokens=sample.metadata["responses"][place], ignore_eos=True
    )
    sample.reward = float(place % 2)
    return sample


def bare(args: Any, rollout_id: int, source: Any, evaluation: bool) -> Any:
    from slimerl.compat.rollout_function import RolloutFnEvalOutput

    context = CONTEXT.get()
    client, tokenizer = context.dispatcher.pool.engines[0].client, context.dispatcher.tokenizer
    rows = [json.loads(line) for line in Path(args.prompt_data).read_text().splitlines()][
        : args.rollout_batch_size
    ]
    pairs = [(tokenizer.encode(row["input"]), n) for row in rows for n in row["lengths"]["responses"]]
    request = {
        "input_ids": [prompt for prompt, _ in pairs],
        "sampling_params": [{"max_new_tokens": length, "ignore_eos": True} for _, length in pairs],
        "return_logprob": True,
    }

    async def run() -> float:
        start = time.perf_counter()
        await client.generate(request)
        seconds = time.perf_counter() - start
        await client.flush()
        return seconds

    return RolloutFnEvalOutput(
        {}, {"eval/bare_time": asyncio.run_coroutine_threadsafe(run(), context.loop).result()}
    )


def main(flags: list[str]) -> None:
    folder, rng = Path(tempfile.mkdtemp(prefix="slimerl-step-")), random.Random(0)
    with (folder / "prompts.jsonl").open("w") as file:
        for _ in range(workloads.GROUPS):
            prompt, response = workloads.LENGTHS["math"]
            text = "".join(rng.choices(string.ascii_letters, k=workloads.near(prompt, rng)))
            responses = [workloads.near(response, rng) for _ in range(workloads.GROUP_SIZE)]
            print(json.dumps({"input": text, "lengths": {"responses": responses}}), file=file)
    print(workloads.in_own_process(workloads.write_model, MODEL))
    paths = ["--hf-checkpoint", MODEL, "--prompt-data", folder / "prompts.jsonl", "--run-dir", folder]
    subprocess.run([sys.executable, "train.py", *map(str, paths), *FLAGS.split(), *flags], check=True)

    steps = workloads.read_metrics(folder, "rollout/step")[WARM_STEPS:]
    for step in steps:
        step["perf/step_time"] -= step.pop("perf/eval_time", 0)
    phases = [name for name in steps[0] if name.startswith("perf/") and name.endswith("_time")]
    seconds = {
        name[5:-5]: statistics.median(step[name] for step in steps) for name in phases if name in steps[1]
    }
    workloads.keep("step", seconds)
    print("median seconds:", {name: round(value, 3) for name, value in seconds.items()})
    rest = 1 - (seconds["rollout"] + seconds["train"]) / seconds["step"]
    gap = max(
        step["train/train_rollout_logprob_abs_diff"] for step in workloads.read_metrics(folder, "train/step")
    )
    print("\n| measure | target | measured |\n|---|---|---|")
    if bare_times := [line["eval/bare_time"] for line in workloads.read_metrics(folder, "eval/step")]:
        ratio = statistics.median(bare_times) / seconds["rollout"]
        print(f"| generation, against the bare server | 97% | {ratio:.1%} |")
    print(f"| weight sync | 0.1 s | {seconds['update_weights']:.3f} s |")
    print(f"| neither generation nor training | under 5% | {rest:.1%} |")
    print(f"| largest log-prob gap | under 0.05 | {gap:.3f} |")


if __name__ == "__main__":
    main(sys.argv[1:])
