"""Checks an agent's shell command, and prepares its variables, stdin and folder for an episode.

A command is sealed if the data set's reward scores its episodes. The model may steer all that such a command
does, so the command starts in its own folder, gets no label, and prints no reward.
"""

import os
import re
import shlex
import subprocess
from dataclasses import asdict, replace
from typing import Any

from slimerl.agents.jobs import Job, Task, client_variables, json_line
from slimerl.types.errors import EpisodeFailed, UsageError

PROMPT_VARIABLE = "SLIMERL_PROMPT"
MAX_PROMPT_BYTES = (1 << 17) - 32  # Linux's limit on a variable, less its name
FOR_AGENT = "for_agent"  # the key of the metadata that a sealed command gets
SCRIPT = re.compile(r"[\w./-]+\.(?:py|sh|js|mjs|ts|rb|yaml|yml|toml)\b")


def takes_prompt_variable(command: str) -> bool:
    return PROMPT_VARIABLE in command


def scripts_of(command: str) -> list[str]:
    """Return the scripts and settings files that the command names, among those that exist here."""
    return [path for path in SCRIPT.findall(command) if os.path.isfile(path)]


def check_command(name: str, command: str) -> None:
    """Refuse a command that no shell can start."""
    parsed = _shell("-n", "-c", command)
    if parsed.returncode:
        raise UsageError(f"{name} is not a shell command: {parsed.stderr.strip()}")
    first_word = command.split()[0]
    is_plain = shlex.quote(first_word) == first_word and "=" not in first_word
    if is_plain and _shell("-c", 'command -v "$0"', first_word).returncode:
        raise UsageError(f"{name}: there is no program {first_word}")


def check_sealed_command(name: str, command: str) -> None:
    """Refuse a command that starts a program or a script by a path from the driver's working folder."""
    words = [word for word in command.split() if "=" not in word]
    for word in words[:2]:
        is_path = "/" in word or SCRIPT.fullmatch(word)
        if is_path and not os.path.isabs(word) and os.path.isfile(word):
            raise UsageError(
                f"{name} starts in an empty folder, since the set's reward scores it. "
                f"Write {os.path.abspath(word)} in place of {word}"
            )


def episode_job(command: str | None, task: Task, root: str, is_sealed: bool) -> Job:
    """Return the job of one episode. `command` is None for a function. `root` contains `task.folder`."""
    variables: dict[str, str | None] = {"SLIMERL_FOLDER": task.folder, "SLIMERL_MODEL": task.model}
    variables |= client_variables(task.base_url.removesuffix("/v1"), task.api_key)
    job = Job(folder=root, task=task, variables=variables)
    if command is None:
        return job
    if not is_sealed:
        return replace(job, stdin=json_line(asdict(task)))
    task = replace(task, label=None, metadata=_for_agent(task.metadata))
    variables |= {"PWD": task.folder, "OLDPWD": None, PROMPT_VARIABLE: _prompt_variable(task.prompt)}
    if not takes_prompt_variable(command):
        return replace(job, task=task, starts_in_folder=True, stdin=json_line(asdict(task)))
    if variables[PROMPT_VARIABLE] is None:
        problem = f"its prompt does not fit ${PROMPT_VARIABLE}, which holds 128 KiB of text and no NUL"
        raise EpisodeFailed("no_call", problem, "")
    return replace(job, task=task, starts_in_folder=True)  # Codex would add its stdin to the prompt


def _for_agent(metadata: dict[str, Any]) -> dict[str, Any]:
    return {FOR_AGENT: metadata[FOR_AGENT]} if FOR_AGENT in metadata else {}


def _prompt_variable(prompt: Any) -> str | None:
    """Return the prompt as one text, or None if no variable can hold it."""
    content = _text_of(prompt).encode(errors="replace")
    return content.decode() if len(content) <= MAX_PROMPT_BYTES and b"\0" not in content else None


def _text_of(value: Any) -> str:
    """Return the text of a prompt, a message or a part of one."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_text_of, value)))
    if isinstance(value, dict):
        return _text_of(value.get("content") or value.get("text") or "")
    return str(value)


def _shell(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["/bin/sh", *arguments], capture_output=True, text=True, errors="replace")
