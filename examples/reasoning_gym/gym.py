"""An agent that gets a second try at a reasoning-gym task, on Anthropic's client.

`python gym.py FOLDER` writes a training set and a held-out set for each task, and the files that list them.
"""

import json
import sys
from pathlib import Path
from typing import Any

import anthropic
import reasoning_gym
import yaml
from reasoning_gym.utils import extract_answer

TASKS = {  # a weight, and the generator's settings: these are easy enough for a very small model
    "chain_sum": (2, {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}),
    "products": (1, {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}),
}
ROWS = {"train": (2000, 0), "heldout": (32, 10**6)}  # how many, and the seed
EXAMPLE = [
    {"role": "user", "content": "State the final answer to the following arithmetic problem: 120 + 3 ="},
    {"role": "assistant", "content": "<answer>123</answer>"},
]
AGAIN = {"role": "user", "content": "No. Again."}
SECOND_TRY = 0.5  # of the reward


def agent(task: Any) -> dict[str, float]:
    client, entry = anthropic.Anthropic(), json.loads(task.label)  # the environment has its address and key
    grade = reasoning_gym.get_score_answer_fn(entry["metadata"]["source_dataset"])
    messages: Any = [*EXAMPLE, {"role": "user", "content": task.prompt}]
    for worth in (1, SECOND_TRY):
        reply: Any = client.messages.create(model=task.model, messages=messages, max_tokens=16)
        answer = extract_answer(reply.content[0].text) if reply.content else None
        if answer is not None and grade(answer, entry) == 1:
            return {"score": worth, "first_try": worth == 1, "formatted": True}
        messages += [{"role": "assistant", "content": reply.content}, AGAIN]
    return {"score": 0, "first_try": False, "formatted": answer is not None}


def write_sets(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    held_out: set[str] = set()
    for part in ("heldout", "train"):
        (size, seed), sets = ROWS[part], {}
        for name, (weight, settings) in TASKS.items():
            entries = reasoning_gym.create_dataset(name, size=size, seed=seed, **settings)
            rows = [
                {"input": x["question"], "label": json.dumps(x)}
                for x in entries
                if x["question"] not in held_out
            ]
            (path := folder / f"{name}-{part}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
            sets[name] = {"path": str(path)} | ({"weight": weight} if part == "train" else {})
            held_out |= {row["input"] for row in rows if part == "heldout"}
        (folder / f"{part}.yaml").write_text(yaml.safe_dump({"datasets": sets}))


if __name__ == "__main__":
    write_sets(Path(sys.argv[1]))
