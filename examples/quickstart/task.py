"""The quickstart's task: name the larger of two numbers. `python task.py FOLDER` writes its prompts."""

import itertools
import json
import os
import random
import re
import sys
from pathlib import Path
from typing import Any

HELD_OUT = 64
LEAST_DIFFERENCE = 30  # with close pairs, a short run may settle on always naming the first number


async def reward(args: Any, sample: Any) -> float:
    """1 if the first number in the reply is the right one."""
    number = re.search(r"\d+", sample.response)
    return float(number is not None and number[0] == str(sample.label))


def write_prompts(folder: Path) -> None:
    rng = random.Random(0)
    # Unordered, so no held-out pair is trained in reverse.
    pairs = [(a, b) for a, b in itertools.combinations(range(10, 100), 2) if b - a >= LEAST_DIFFERENCE]
    rng.shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("heldout", pairs[:HELD_OUT]), ("train", pairs[HELD_OUT:])):
        # Each pair comes in both orders, side by side, so no batch rewards always naming the first number.
        orders = [order for small, large in part for order in ((large, small), (small, large))]
        rows = ({"input": f"Which is larger, {a} or {b}?", "label": str(max(a, b))} for a, b in orders)
        draft = folder / f".{name}.{os.getpid()}"  # another run may be reading the file
        draft.write_text("".join(json.dumps(row) + "\n" for row in rows))
        draft.replace(folder / f"{name}.jsonl")


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
