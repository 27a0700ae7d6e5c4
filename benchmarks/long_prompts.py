"""Writes three kinds of prompt that draw long answers from a small instruct model.

The variable GSM8K must name the data's folder, as the README of examples/gsm8k says.
"""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

PROBLEMS_A_PROMPT = 6
SOLVE_ALL = (
    f"Solve all {PROBLEMS_A_PROMPT} problems, in order. "
    "For each one, reason step by step, and put the final answer in \\boxed{}."
)
VARY = (
    "Solve this problem step by step. "
    "Then write eight variations of it with other numbers, and solve each of them step by step."
)
PROSE_TASKS = (
    "Write a very long story of at least 2000 words, in ten chapters, about {}.",
    "Write a complete textbook chapter of 2000 words about {}, with ten sections, examples and exercises.",
    "Give me a list of 30 questions about {}, each with a detailed answer.",
    "Write a complete Python application about {} with ten classes, docstrings and unit tests.",
)
TOPICS = ("machine learning", "schools", "money", "revolutions", "gardens", "volcanoes", "jazz", "networks")


def by_kind() -> dict[str, Iterator[str]]:
    """Return the prompts of each kind. No problem is in two prompts."""
    with Path(os.environ["GSM8K"], "test.jsonl").open(encoding="utf-8-sig") as file:
        questions = iter([json.loads(line)["question"] for line in file if line.strip()])
    return {
        "problems": map(_sheet, itertools.batched(questions, PROBLEMS_A_PROMPT)),
        "variations": (f"{question}\n{VARY}" for question in questions),
        "prose": (task.format(topic) for topic in TOPICS for task in PROSE_TASKS),
    }


def _sheet(questions: tuple[str, ...]) -> str:
    numbered = [f"Problem {number}: {question}" for number, question in enumerate(questions, start=1)]
    return "\n\n".join([*numbered, SOLVE_ALL])
