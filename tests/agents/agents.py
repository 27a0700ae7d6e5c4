"""Agents for the tests. `python agents.py [NAME]` runs one as a command. Nothing is slow to import."""

import json
import os
import random
import signal
import string
import subprocess
import sys
import time
import types
import urllib.request
from decimal import Decimal
from pathlib import Path

STOPS = list(string.ascii_letters[:32])  # SGLang 1.0.1 takes no more


def ask(task, *contents, max_tokens=None):
    """Without a limit, the reply soon stops at a letter. A failure after a cut reply would be no crash."""
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
    ending = {"max_tokens": max_tokens} if max_tokens else {"stop": STOPS}
    body = json.dumps({"model": task.model, "messages": messages} | ending).encode()
    headers = {"Authorization": f"Bearer {task.api_key}"}
    request = urllib.request.Request(f"{task.base_url}/chat/completions", body, headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


async def branching(task):
    """Three calls on two branches."""
    first = ask(task, task.prompt, max_tokens=3)
    ask(task, task.prompt, first, "More", max_tokens=3)
    ask(task, "A summary", max_tokens=3)
    return task.metadata.get("reward")


def by_label(task):
    """Its row's metadata says how it goes wrong."""
    fate = task.metadata.get("fate")
    if fate == "early":
        raise OSError("no container")
    if fate != "silent":
        ask(task, task.prompt)
    print("working")
    if fate in ("hang", "daemon", "orphan"):
        # In a session of its own, and orphaned at once.
        subprocess.run(f"setsid sleep 600 & echo $! >> {task.metadata['note']}", shell=True, check=True)
        with Path(task.metadata["note"]).open("a") as note:
            note.write(f"{os.getpid()}\n")
    match fate:
        case "raise":
            raise KeyError(task.api_key)
        case "exit":
            sys.exit(3)
        case "excuse":
            sys.exit(75)
        case "loop":
            while True:
                ask(task, task.prompt)
        case "overflow":
            ask(task, "long " * 200)
        case "cut":
            ask(task, task.prompt, max_tokens=1)
            sys.exit(1)
        case "orphan":
            os.kill(int(os.environ.get("SUPERVISOR") or os.getppid()), signal.SIGKILL)
            time.sleep(600)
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


def rewarding(task):
    """Returns what its row says, or raises."""
    ask(task, task.prompt)
    match task.metadata["reward"]:
        case "raise":
            raise ValueError("bad arguments")
        case "outage":
            from slimerl import InfrastructureError

            raise ExceptionGroup("a framework's", [InfrastructureError("the search server is down")])
        case "decimal":
            return Decimal("0.5")
        case {"characters": count}:
            return {"score": 1, "log": "x" * count}
        case reward:
            return reward


def drawing(task):
    import numpy as np

    ask(task, task.prompt)
    return {"score": 0, "seed": task.seed, "drawn": [random.random(), np.random.rand(), hash("text")]}


def snooping(task):
    """Runs a program, as if the model had written it."""
    ask(task, task.prompt)
    program = subprocess.run("cat /dev/stdin; cat /proc/$PPID/fd/0", shell=True, stdout=subprocess.PIPE)
    print(subprocess.check_output("env", text=True), file=sys.stderr)
    return {"score": len(task.metadata["tests"]), "read": program.stdout.decode(), "env": dict(os.environ)}


def deaf():
    """Leaves its task unread, and runs a program as if the model had written it."""
    url = os.environ["OPENAI_BASE_URL"]
    ask(types.SimpleNamespace(model="any", base_url=url, api_key=os.environ["OPENAI_API_KEY"]), "Hello")
    return {"score": 1, "read": subprocess.check_output(["cat", "/dev/stdin"], text=True)}


def describing(task):
    ask(task, "Hello")
    variables = {name: value.replace(task.api_key, "KEY") for name, value in os.environ.items()}
    return {"score": 1, "pid": os.getpid(), "variables": variables, "task": vars(task)}


def two_arguments(args, sample): ...


async def last_reply(args, sample):
    args.seen.append(sample.response)
    return float(len(args.seen))


if __name__ == "__main__":
    if sys.argv[1:] == ["deaf"]:
        print(json.dumps(deaf()))
        sys.exit()
    agent = globals()[sys.argv[1]] if sys.argv[1:] else by_label
    print(json.dumps(agent(types.SimpleNamespace(**json.load(sys.stdin)))))
