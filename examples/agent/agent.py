"""An ordinary tool loop on OpenAI's client. `python agent.py FOLDER` writes its prompts.

It is asked for a number about someone. Each row draws them anew, so only the right call finds the answer.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

import yaml
from openai import AsyncOpenAI

QUESTIONS = {
    "age": "How old is {}?",
    "room": "Which room is {} in?",
    "bus": "Which bus does {} take?",
    "floor": "Which floor does {} live on?",
}
NAME = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TOOLS: Any = [{"type": "function", "function": {"name": tool, "parameters": NAME}} for tool in QUESTIONS]
EXAMPLE_CALL = {"name": "age", "arguments": '{"name": "Tom"}'}
EXAMPLE = [  # without it, a model this small never writes a call
    {"role": "user", "content": "How old is Tom?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": EXAMPLE_CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "31"},
    {"role": "assistant", "content": "31"},
]
NAMES = {
    "train": "Ada Ben Carl Dora Emma Finn Gina Hugo Ivan Jane Kate Liam Mary Nina Omar Paul Rosa Sam Tina "
    "Victor Walter Alice Bruno Clara David Elena Frank Grace Henry Irene Jack Laura",
    "heldout": "Anna Bob Chris Diana Eric Fiona George Helen James Karen Leo Maria Nick Olivia Peter Ruth",
}


async def agent(task: Any) -> dict[str, float]:
    client = AsyncOpenAI(base_url=task.base_url, api_key=task.api_key)
    messages: Any = [*EXAMPLE, {"role": "user", "content": task.prompt}]
    results = []
    for _ in range(2):
        reply = await client.chat.completions.create(
            model=task.model, messages=messages, tools=TOOLS, max_tokens=12
        )
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            results.append(look_up(task.metadata, call.function.name, json.loads(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": results[-1]})
    right = re.findall(r"\d+", message.content or "") == [task.label]
    return {"score": float(right), "looked_up": float(task.label in results)}


def look_up(person: dict[str, str], tool: str, arguments: dict[str, Any]) -> str:
    return person[tool] if arguments == {"name": person["name"]} else "Error: no such name"


def write_prompts(folder: Path) -> None:
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for part, repeats in (("train", 4), ("heldout", 1)):
        rows = []
        for name in NAMES[part].split() * repeats:
            for tool, question in QUESTIONS.items():
                numbers = map(str, rng.sample(range(10, 100), len(QUESTIONS)))
                person = {"name": name, "source_name": tool} | dict(zip(QUESTIONS, numbers, strict=True))
                rows.append({"input": question.format(name), "label": person[tool], "metadata": person})
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sets = {"heldout": {}, "heldout-greedy": {"temperature": 0}}
    settings = {"defaults": {"path": str(folder / "heldout.jsonl")}, "datasets": sets}
    (folder / "heldout.yaml").write_text(yaml.safe_dump(settings))


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
