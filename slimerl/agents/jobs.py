"""Defines what an owner, the server of `worker.py`, a supervisor and an agent tell each other."""

import json
import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from slimerl.agents.shared_main import for_json

NOT_THE_MODELS_FAULT = os.EX_TEMPFAIL  # the exit status 75
READY = b"\0"
DRAIN_STDIN = b"\n"  # a supervisor echoes this request once it has drained stdin
STOP = b"."
MAX_REWARD_BYTES = 1 << 20
MAX_REPORT_BYTES = 16 << 20  # JSON may escape one byte as six characters


@dataclass(frozen=True)
class Task:
    """Holds what an agent gets for one episode: its row, and how to reach the policy."""

    prompt: Any  # the row's own text or messages
    label: Any
    metadata: dict[str, Any]
    base_url: str
    api_key: str = field(repr=False)
    model: str
    seed: int  # follows from --seed and the sample's index
    max_context: int = 0  # tokens that a call's prompt and reply may have
    sample_id: int | None = None  # the sample's `index`
    group_id: int | None = None  # the samples of one prompt share it
    step: int = 0  # the number of its rollout, or in an evaluation the rollouts trained so far
    evaluation: bool = False
    folder: str = ""  # empty at the start, and removed after the reward


@dataclass(frozen=True)
class Setup:
    """What the server is told at its start."""

    packed_function: bytes | None
    command: str | None
    deterministic: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a supervisor is told to run: one episode, or with no task a long-lived worker."""

    folder: str  # it holds the task's folder, and is removed at the end
    task: Task | None = None
    variables: Mapping[str, str | None] = field(repr=False)  # None removes one
    stdin: bytes = field(default=b"", repr=False)
    starts_in_folder: bool = False
    exit_seconds: float = 0.0  # how long the process may take to end by itself, once it is told to stop


@dataclass(frozen=True)
class Report:
    """What a supervisor tells its owner. The defaults describe a supervisor that was killed."""

    status: int | None = -signal.SIGKILL  # the agent's; None if it was stopped
    stdout: str = ""
    stderr: str = ""
    reward: str | None = ""  # the line that should hold the reward; None if it exceeds MAX_REWARD_BYTES


def client_variables(url: str, key: str) -> dict[str, str]:
    """Return the variables by which clients find the endpoint. Anthropic's adds /v1 to `url` itself."""
    openai = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": key}
    return openai | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}


def json_line(value: Any) -> bytes:
    return json.dumps(value, default=for_json).encode() + b"\n"
