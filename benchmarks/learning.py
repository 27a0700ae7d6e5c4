"""Checks that each estimator and loss raises the reward of a tiny random model, with a real engine.

    python -m benchmarks.learning [NAME...] [-- more train flags]

The task: given a digit, reply with the next two, counting modulo 8. Each right digit earns a half.
"""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.workloads import ROOT, read_metrics, write_rows
from slimerl import Sample
from slimerl.algorithms.advantages import ESTIMATORS
from slimerl.algorithms.losses import DEFAULT_LOSS, LOSSES
from slimerl.system.network import held_port

DIGITS = "01234567"
LEAST_GAIN = 0.3
ENGINE_SECONDS = 600
FLAGS = """
    --label-key label --rollout-max-response-len 2 --n-samples-per-eval-prompt 16
    --num-rollout 30 --rollout-batch-size 8 --n-samples-per-prompt 8 --num-steps-per-rollout 2
    --rollout-shuffle --lr 1e-3 --reward benchmarks.learning.reward
"""
# Each estimator runs with the default loss, and each other loss with the default estimator.
ALGORITHMS = {name: f"--advantage-estimator {name}" for name in ESTIMATORS}
ALGORITHMS |= {name: f"--policy-loss {name}" for name in LOSSES if name != DEFAULT_LOSS}
ALGORITHMS["ppo"] += " --normalize-advantages --lambd 0.95"


async def reward(sample: Sample) -> float:
    """Return the share of the label's digits that the reply has in the right place."""
    right = sum(ours == theirs for ours, theirs in zip(sample.response, sample.label, strict=False))
    return right / len(sample.label)


def write_model(folder: Path) -> None:
    """Write a small Qwen3 with random weights, whose tokens are the digits, "=" and an end token."""
    import torch
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

    vocabulary = {token: i for i, token in enumerate([*DIGITS, "=", "<eos>"])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=len(vocabulary),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=512,
        eos_token_id=vocabulary["<eos>"],
    )
    Qwen3ForCausalLM(config).save_pretrained(folder)


def write_prompts(path: Path) -> None:
    """Write a row for each digit."""
    twice = DIGITS * 2
    rows = [{"input": f"={digit}", "label": twice[i + 1 : i + 3]} for i, digit in enumerate(DIGITS)]
    write_rows(path, rows)


@contextlib.contextmanager
def engine(model: Path, log: Path) -> Iterator[str]:
    """Yield the address of an engine. It serves every run, since each first sends its own weights."""
    serve = [sys.executable, "-m", "slimerl", "serve", "--hf-checkpoint", str(model)]
    with (
        held_port() as port,
        log.open("w") as output,
        subprocess.Popen([*serve, "--port", str(port)], stdout=output, stderr=output, cwd=ROOT) as server,
    ):
        try:
            deadline = time.monotonic() + ENGINE_SECONDS
            while not _listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the engine did not start:\n{log.read_text()[-4000:]}")
                time.sleep(0.5)
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def train(name: str, folder: Path, address: str, more_flags: list[str]) -> list[float]:
    """Run train.py with one algorithm, and return the mean reward of each evaluation."""
    prompts = str(folder / "prompts.jsonl")
    command = [sys.executable, str(ROOT / "train.py"), *FLAGS.split(), *ALGORITHMS[name].split()]
    command += ["--hf-checkpoint", str(folder / "model"), "--rollout-external-engine-addrs", address]
    command += ["--prompt-data", prompts, "--eval-prompt-data", "task", prompts]
    command += ["--run-dir", str(folder / name), *more_flags]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(f"{name} failed:\n{result.stdout[-4000:]}")
    return [evaluation["eval/task"] for evaluation in read_metrics(folder / name, "eval/task")]


def main(argv: list[str]) -> None:
    separator = argv.index("--") if "--" in argv else len(argv)
    names = argv[:separator] or list(ALGORITHMS)
    more_flags = argv[separator + 1 :]
    if any(name not in ALGORITHMS for name in names):
        sys.exit(f"{__doc__}\nNames: {', '.join(ALGORITHMS)}")
    missed = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_model(folder / "model")
        write_prompts(folder / "prompts.jsonl")
        with engine(folder / "model", folder / "engine.log") as address:
            print("| algorithm | reward before | reward after |\n|---|---|---|", flush=True)
            for name in dict.fromkeys(names):  # each name once, since it names its run's folder
                rewards = train(name, folder, address, more_flags)
                print(f"| `{name}` | {rewards[0]:.2f} | {rewards[-1]:.2f} |", flush=True)
                if rewards[-1] - rewards[0] < LEAST_GAIN:
                    missed.append(name)
    if missed:
        sys.exit(f"the reward rose by less than {LEAST_GAIN} under {', '.join(missed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
