"""What prefix sharing saves on a CPU: `python -m benchmarks.cpu_sharing [CHECKPOINT]`.

Replays a group of 8 with a 600-token prompt and 16-token responses through train.py, with and without it.
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

import slimerl
from benchmarks.workloads import read_metrics
from slimerl.data.dumps import save_dump

GROUPS, GROUP_SIZE, PROMPT, RESPONSE = 1, 8, 600, 16


def main(checkpoint: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    rng, samples, seconds = random.Random(0), list[slimerl.Sample](), {}
    for group in range(GROUPS):
        prompt = rng.choices(range(100), k=PROMPT)
        for i in range(GROUP_SIZE):
            tokens = prompt + rng.choices(range(100), k=RESPONSE)
            samples.append(
                slimerl.Sample(group, len(samples), tokens=tokens, response_length=RESPONSE, reward=i % 2)
            )
    with tempfile.TemporaryDirectory() as folder:
        save_dump(dump := f"{folder}/rollout.pt", 0, samples)
        for flat in (False, True):
            run_dir = Path(folder) / str(flat)
            slimerl.train(
                hf_checkpoint=checkpoint,
                device="cpu",
                load_debug_rollout_data=dump,
                num_rollout=2,
                disable_prefix_sharing=flat,
                run_dir=run_dir,
            )
            seconds[flat] = statistics.median(
                step["perf/train_time"] for step in read_metrics(run_dir, "rollout/step")
            )
    shared, unshared = seconds[False], seconds[True]
    print(f"shared {shared:.2f} s, flat {unshared:.2f} s: {unshared / shared:.1f} times faster (target 4)")


if __name__ == "__main__":
    main(*sys.argv[1:])
