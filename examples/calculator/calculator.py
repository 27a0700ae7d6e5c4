"""A calculator that the model may call in the middle of its reply.

`python calculator.py FOLDER` writes the prompts.
"""

import ast
import json
import operator
import random
import re
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

from slimerl import Episode, Sample

MAX_CALLS = 3
MAX_EXPRESSION = 100  # characters
CALL = re.compile(r"<calc>([^<]*)</calc>")
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
HELD_OUT, PROMPTS = 64, 4096


async def generate(args: Any, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    episode = Episode(sample, sampling_params)
    sample.metadata.setdefault("tool_calls", 0)  # on the sample, so that a partial rollout keeps the count
    while not episode.over:
        call = CALL.search(await episode.generate(stop=["</calc>"]))
        if episode.over or not call or sample.metadata["tool_calls"] == MAX_CALLS:
            break
        episode.observe(f"<result>{calculate(call[1])}</result>")
        sample.metadata["tool_calls"] += 1
    return sample


async def reward(args: Any, sample: Sample) -> float:
    """1 if the last number that the model wrote after its last call is the right one."""
    numbers = re.findall(r"-?\d[\d,]*", sample.response.rpartition("</result>")[2])
    return float(bool(numbers) and numbers[-1].replace(",", "") == str(sample.label))


def calculate(expression: str) -> str:
    """Numbers, brackets and + - * /. The model's text is parsed, never run."""
    if len(expression) > MAX_EXPRESSION:
        return "error"
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.6g}"
    except (SyntaxError, ValueError, ArithmeticError):
        return "error"


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
    raise ValueError("not arithmetic")


def _row(a: int, b: int) -> dict[str, Any]:
    messages = [{"role": "system", "content": "Use the calculator: write <calc>expression</calc>."}]
    for x, y in ((12, 34), (71, 58)):  # a small model needs to be shown
        reply = f"<calc>{x} * {y}</calc><result>{x * y}</result> The answer is {x * y}."
        messages.append({"role": "user", "content": f"What is {x} times {y}?"})
        messages.append({"role": "assistant", "content": reply})
    messages.append({"role": "user", "content": f"What is {a} times {b}?"})
    return {"input": messages, "label": str(a * b)}


def write_prompts(folder: Path) -> None:
    pairs = random.Random(0).sample([(a, b) for a in range(100, 1000) for b in range(11, 100)], PROMPTS)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("heldout", pairs[:HELD_OUT]), ("train", pairs[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(_row(*pair)) + "\n" for pair in part))


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
