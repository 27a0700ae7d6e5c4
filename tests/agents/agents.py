"""Agents for the tests. `python agents.py` runs `by_label` as a command. Nothing here is slow to import."""

import json
import os
import signal
import subprocess
import sys
import time
import types
import urllib.request
from pathlib import Path


def ask(task, *contents):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
    body = json.dumps({"model": task.model, "messages": messages, "max_tokens": 3}).encode()
    headers = {"Authorization": f"Bearer {task.api_key}"}
    request = urllib.request.Request(f"{task.base_url}/chat/completions", body, headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


async def branching(task):
    """Three calls on two branches."""
    ask(task, task.prompt, ask(task, task.prompt), "More")
    ask(task, "A summary")
    return task.metadata.get("reward")


def by_label(task):
    """Its row's metadata says how it goes wrong."""
    fate = task.metadata.get("fate")
    if fate != "silent":
        ask(task, task.prompt)
    print("working")
    if fate in ("hang", "daemon"):
        # In a session of its own, and orphaned at once.
        subprocess.run(f"setsid sleep 600 & echo $! >> {task.metadata['note']}", shell=True, check=True)
        with Path(task.metadata["note"]).open("a") as note:
            note.write(f"{os.getpid()}\n")
    match fate:
        case "raise":
            raise KeyError(task.api_key)
        case "exit":
            sys.exit(3)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        case "wait":  # until another has hung
            while len(Path(task.metadata["note"]).read_text().split()) < 2:
                time.sleep(0.01)
        case "flood":
            for stream in (sys.stdout, sys.stderr) * 20:
                stream.buffer.write(b"\xff" * 200_000 + b"\n")
                stream.flush()
    return {"rubbish": "well done", "nan": float("nan"), "keyless": {"other": 1}}.get(fate, task.label % 2)


def describing(task):
    ask(task, "Hello")
    variables = {name: value.replace(task.api_key, "KEY") for name, value in os.environ.items()}
    return {"score": 1, "pid": os.getpid(), "variables": variables, "task": vars(task)}


def two_arguments(args, sample): ...


async def last_reply(args, sample):
    args.seen.append(sample.response)
    return float(len(args.seen))


if __name__ == "__main__":
    print(json.dumps(by_label(types.SimpleNamespace(**json.load(sys.stdin)))))
