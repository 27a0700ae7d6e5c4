"""Defines the models and the batches that the speed targets are stated for, and reads a run's metrics."""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from slimerl import Sample
from testkit import released
from testkit.own_process import in_own_process

ROOT = Path(__file__).resolve().parents[1]
RESULTS = Path("runs/benchmarks")
MODEL = "qwen3-1.7B"
MODEL_FAMILY, MODEL_CONFIG = released.MODELS[MODEL]
VOCAB = MODEL_CONFIG["vocab_size"]

GROUPS = 32
GROUP_SIZE = 8
MEAN_PROMPT = {"math": 256, "agent": 2048, "agent-4096": 4096, "long": 256}
MEAN_RESPONSE = {"math": 768, "agent": 256, "agent-4096": 256}
LONG_MEDIAN = 1536
LONG_CAP = 8192
FLAT_LENGTH = 1024
WHOLE_STEPS = ("agent", "agent-4096", "math", "long")  # the workloads that are also generated


@dataclass(frozen=True, kw_only=True)
class GroupLengths:
    """Counts the tokens of a group's prompt, and of each of its responses."""

    prompt: int
    responses: list[int]


def lengths(workload: str, groups: int = GROUPS, seed: int = 0) -> list[GroupLengths]:
    """Draw lengths uniformly within a quarter of their mean. The responses of `long` are log-normal."""
    rng = random.Random(seed)
    drawn = []
    for _ in range(groups):
        if workload == "long":
            responses = _long_responses(rng)
            prompt = _near(rng, MEAN_PROMPT[workload])
        else:
            prompt = _near(rng, MEAN_PROMPT[workload])
            responses = [_near(rng, MEAN_RESPONSE[workload]) for _ in range(GROUP_SIZE)]
        drawn.append(GroupLengths(prompt=prompt, responses=responses))
    return drawn


def _near(rng: random.Random, mean: int) -> int:
    return rng.randint(mean * 3 // 4, mean * 5 // 4)


def _long_responses(rng: random.Random) -> list[int]:
    median = LONG_MEDIAN * rng.lognormvariate(0, 0.7)
    responses = [round(median * rng.lognormvariate(0, 0.4)) for _ in range(GROUP_SIZE)]
    return [min(max(length, 1), LONG_CAP) for length in responses]


def samples(workload: str, groups: int = GROUPS, seed: int = 0) -> list[Sample]:
    """Return a batch of the workload. The samples of `flat` are of equal length, and share nothing."""
    if workload == "flat":
        group = GroupLengths(prompt=1, responses=[FLAT_LENGTH - 1] * GROUP_SIZE)
        return samples_of([group] * groups, seed)
    return samples_of(lengths(workload, groups, seed), seed)


def samples_of(groups: list[GroupLengths], seed: int = 0, vocab: int = VOCAB) -> list[Sample]:
    """Return samples of random tokens. No group has equal rewards, and no prompt of one token is shared."""
    rng = random.Random(seed)
    batch: list[Sample] = []
    for group_index, group in enumerate(groups):
        shared_prompt = rng.choices(range(vocab), k=group.prompt)
        for place, length in enumerate(group.responses):
            index = len(batch)
            prompt = shared_prompt if group.prompt > 1 else [index]
            sample = Sample(
                group_index=group_index,
                index=index,
                tokens=prompt + rng.choices(range(vocab), k=length),
                response_length=length,
                reward=float(place % 2),
            )
            batch.append(sample)
    return batch


def model(name: str = MODEL, layers: int | None = None) -> Path:
    """Return a folder with random weights of that model's shape, and a tokenizer of characters."""
    folder = Path(tempfile.gettempdir()) / f"slimerl-{name}-{layers or 'all'}-layers"
    if not (folder / "tokenizer.json").exists():
        overrides = {"num_hidden_layers": layers} if layers else {}
        in_own_process(_write_model, folder, name, overrides)
    return folder


def _write_model(folder: Path, name: str, overrides: dict[str, int]) -> None:
    import torch

    with torch.device("cuda"):
        released.model(folder, name, **overrides)


def write_rows(path: Path, rows: list[dict]) -> None:
    """Write a JSONL file."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_metrics(run_dir: Path, key: str) -> list[dict[str, float]]:
    """Return the records of a run's metrics that have this key, such as "rollout/step"."""
    records = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if key in record]
