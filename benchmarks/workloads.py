"""The model and the batches that the speed targets are stated for."""

import json
import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from slimerl import Sample

QWEN3_1_7B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "eos_token_id": 2,
}
MODEL = Path(tempfile.gettempdir()) / "slimerl-qwen3-1.7b-shape"
RESULTS = Path("runs/benchmarks")
GROUPS, GROUP_SIZE = 32, 8
LONG_MEDIAN, LONG_CAP = 1536, 8192
LENGTHS = {"math": (256, 768), "agent": (2048, 256), "flat": (1, 1023)}  # prompt, response


def near(mean: int, rng: random.Random) -> int:
    return rng.randint(mean * 3 // 4, mean * 5 // 4)


def long_lengths(groups: int = GROUPS, seed: int = 0) -> list[tuple[int, list[int]]]:
    """Of `long`: each group's prompt and responses. These are log-normal, between groups and within one."""
    rng, lengths = random.Random(seed), []
    for _ in range(groups):
        median = LONG_MEDIAN * rng.lognormvariate(0, 0.7)
        responses = [round(median * rng.lognormvariate(0, 0.4)) for _ in range(GROUP_SIZE)]
        lengths.append((near(256, rng), [min(max(each, 1), LONG_CAP) for each in responses]))
    return lengths


def samples(
    workload: str, groups: int = GROUPS, seed: int = 0, lengths: tuple[int, int] | None = None
) -> list[Sample]:
    """Lengths are uniform within a quarter of their mean, except in `flat`. No group has equal rewards."""
    rng, made = random.Random(seed), list[Sample]()
    prompt_length, response_length = lengths or LENGTHS[workload]

    def tokens(count: int) -> list[int]:
        return rng.choices(
            range(QWEN3_1_7B["vocab_size"]), k=count if workload == "flat" else near(count, rng)
        )

    for group in range(groups):
        prompt = tokens(prompt_length)
        for i in range(GROUP_SIZE):
            response = tokens(response_length)
            whole = (tokens(prompt_length) if workload == "flat" else prompt) + response
            made.append(
                Sample(group, len(made), tokens=whole, response_length=len(response), reward=float(i % 2))
            )
    return made


def write_model(folder: Path) -> str:
    """Qwen3-1.7B's shape with random weights and a tokenizer of characters. Returns the card's name."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.tiny import tokenizer

    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        with torch.device("cuda"):
            config = AutoConfig.for_model("qwen3", **QWEN3_1_7B)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    return torch.cuda.get_device_name()


def in_own_process(function: Any, *args: Any) -> Any:
    """So that this process holds no GPU memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def keep(name: str, seconds: dict[str, float]) -> None:
    """For benchmarks.picture."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(seconds))


def read_metrics(run_dir: Path, axis: str) -> list[dict[str, float]]:
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if axis in line]
