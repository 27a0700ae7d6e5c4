"""Runs one agent under a supervisor, which forks the agent and drains its output.

Once the agent ends or is told to stop, the supervisor kills every process that the agent started. It removes
the episode's folder when its owner hangs up. The owner is the driver, or our process on another node.
"""

import asyncio
import contextlib
import inspect
import json
import os
import random
import selectors
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from slimerl.agents import processes
from slimerl.agents.folders import make_folder, remove_folder
from slimerl.agents.jobs import (
    DRAIN_STDIN,
    MAX_REWARD_BYTES,
    NOT_THE_MODELS_FAULT,
    READY,
    Job,
    Report,
    Task,
    json_line,
)
from slimerl.agents.programs import set_up_programs
from slimerl.system.blame import error_chain
from slimerl.types.credentials import MASK
from slimerl.types.errors import InfrastructureError

KEPT_BYTES = 1 << 16  # of the end of what an agent prints


@dataclass(frozen=True)
class Agent:
    function: Callable[[Task], Any] | None
    command: str | None
    deterministic: bool


class _Output:
    """A pipe from the agent, of which the end is kept."""

    def __init__(self, kept_bytes: int) -> None:
        self.read_end, self.write_end = os.pipe()
        self._kept_bytes = kept_bytes
        self._tail = bytearray()
        os.set_blocking(self.read_end, False)

    def drain(self) -> bool:
        """Read once, and return whether there was anything to read."""
        try:
            self._tail += os.read(self.read_end, KEPT_BYTES)
        except BlockingIOError:  # a read never meets the pipe's end, since we hold the write end too
            return False
        del self._tail[: -self._kept_bytes]
        return True

    def ending(self) -> str:
        return self._tail[-KEPT_BYTES:].decode(errors="replace")

    def reward_line(self) -> str | None:
        line = self._tail.rstrip().rpartition(b"\n")[2]
        return line.decode(errors="replace") if len(line) <= MAX_REWARD_BYTES else None


class _Input:
    """A command's stdin. It is a pipe, so once the task has been read or drained, nobody can read it."""

    def __init__(self, content: bytes) -> None:
        self.read_end, self.write_end = os.pipe()
        self._left = memoryview(content)
        self._is_open = True
        os.set_blocking(self.write_end, False)

    def feed(self, selector: selectors.BaseSelector) -> None:
        """Write what the pipe has room for, and close it after the last byte."""
        if not self._is_open:
            return
        with contextlib.suppress(BlockingIOError):
            written = os.write(self.write_end, self._left)
            self._left = self._left[written:]
        if not self._left:
            self._close(selector)

    def drain(self, selector: selectors.BaseSelector) -> None:
        """Throw away all of the task that the agent has not read."""
        self._close(selector)
        os.set_blocking(self.read_end, False)
        with contextlib.suppress(BlockingIOError):
            while os.read(self.read_end, KEPT_BYTES):
                continue

    def _close(self, selector: selectors.BaseSelector) -> None:
        if self._is_open:
            self._is_open = False
            selector.unregister(self.write_end)
            os.close(self.write_end)


@dataclass(frozen=True)
class _Pipes:
    stdin: _Input
    channel: int | None  # a long-lived worker gets this socket as its stdin, in place of the pipe
    stdout: _Output
    stderr: _Output
    returned: _Output  # a function's result


def supervise(agent: Agent, owner_fd: int, channel: int | None = None) -> None:
    owner = Connection(owner_fd)
    with contextlib.suppress(ConnectionError, EOFError):  # the owner has gone
        os.write(owner_fd, READY)
        job: Job = owner.recv()
        try:
            report = json.dumps(vars(_run(agent, job, owner, channel)))
            if job.task:
                report = report.replace(job.task.api_key, MASK)
            with open(owner_fd, "w", closefd=False) as stream:
                stream.write(report + "\n")
            while os.read(owner_fd, 1):  # a reward may read the folder until the owner hangs up
                continue
        finally:
            remove_folder(job.folder)


def _run(agent: Agent, job: Job, owner: Connection, channel: int | None) -> Report:
    """Run the agent until it ends or is to stop, and then kill all that it started."""
    processes.adopt_orphans()
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    reward_room = MAX_REWARD_BYTES + KEPT_BYTES  # the extra room shows whether a line is too long
    pipes = _Pipes(
        stdin=_Input(job.stdin),
        channel=channel,
        stdout=_Output(reward_room if agent.command else KEPT_BYTES),
        stderr=_Output(KEPT_BYTES),
        returned=_Output(reward_room),
    )
    pid = os.fork()
    if not pid:
        owner.close()
        exit_after(_become_agent, agent, job, pipes)
    try:
        if channel is not None:
            os.close(channel)
        status = _attend(pid, pipes, woken, owner.fileno(), job.exit_seconds)
    finally:
        processes.kill_descendants(pid)
    for output in (pipes.stdout, pipes.stderr, pipes.returned):
        while output.drain():
            continue
    reward = (pipes.stdout if agent.command else pipes.returned).reward_line()
    return Report(status=status, stdout=pipes.stdout.ending(), stderr=pipes.stderr.ending(), reward=reward)


def _attend(pid: int, pipes: _Pipes, woken: int, owner: int, exit_seconds: float) -> int | None:
    """Feed and drain the agent's pipes. Returns its exit status, or None if it has to be killed."""
    deadline = None
    with selectors.PollSelector() as selector:
        selector.register(owner, selectors.EVENT_READ)
        selector.register(woken, selectors.EVENT_READ)
        selector.register(pipes.stdin.write_end, selectors.EVENT_WRITE)
        for output in (pipes.stdout, pipes.stderr, pipes.returned):
            selector.register(output.read_end, selectors.EVENT_READ, output)
        while processes.exit_status(pid) is None:
            seconds = None if deadline is None else deadline - time.monotonic()
            if seconds is not None and seconds <= 0:
                return None
            for ready, _ in selector.select(seconds):
                if ready.fd == owner and _is_to_stop(owner):
                    selector.unregister(owner)
                    deadline = time.monotonic() + exit_seconds
                elif ready.fd == owner:
                    pipes.stdin.drain(selector)
                    os.write(owner, DRAIN_STDIN)
                elif ready.fd == woken:
                    os.read(woken, KEPT_BYTES)
                elif ready.data:
                    ready.data.drain()
                else:
                    pipes.stdin.feed(selector)
        return processes.exit_status(pid)


def _is_to_stop(owner: int) -> bool:
    """Read the owner's request. Any request but DRAIN_STDIN means to stop, as does the owner's death."""
    try:
        return os.read(owner, 1) != DRAIN_STDIN
    except ConnectionError:
        return True


def _become_agent(agent: Agent, job: Job, pipes: _Pipes) -> None:
    os.setsid()
    processes.die_with_parent()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.close(pipes.stdin.write_end)
    os.dup2(pipes.stdin.read_end, 0)
    os.dup2(pipes.stdout.write_end, 1)
    os.dup2(pipes.stderr.write_end, 2)
    if pipes.channel is not None:
        os.dup2(pipes.channel, 0)
        os.close(pipes.channel)
    _set_up(job)
    if agent.function:
        assert job.task
        seed_generators(job.task.seed if agent.deterministic else None)
        _call_function(agent.function, job.task, pipes.returned.write_end)
        return
    # Python ignores these, and a shell would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv("/bin/sh", ["sh", "-c", str(agent.command)])


def _set_up(job: Job) -> None:
    """Make the job's folders, and give this process its variables."""
    make_folder(job.folder)
    task = job.task
    if task:
        make_folder(task.folder)
        settings = Path(job.folder, "programs")
        os.environ.update(
            set_up_programs(settings, base_url=task.base_url, model=task.model, max_context=task.max_context)
        )
        if job.starts_in_folder:
            os.chdir(task.folder)
    for name, value in job.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def seed_generators(seed: int | None) -> None:
    """Seed the random generators. None gives fresh seeds, or all forks would draw the same numbers."""
    random.seed(seed)
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        numpy_random.seed(seed)
    torch = sys.modules.get("torch")
    if torch:
        if seed is None:
            torch.seed()
        else:
            torch.manual_seed(seed)


def _call_function(function: Callable[[Task], Any], task: Task, returned: int) -> None:
    result = function(task)
    if inspect.isawaitable(result):
        result = asyncio.run(_awaited(result))
    with open(returned, "wb") as stream:
        stream.write(json_line(result))


async def _awaited(result: Any) -> Any:
    return await result


def exit_after(function: Callable[..., None], *arguments: Any) -> NoReturn:
    """Call a function and exit, since a forked process must never return into its parent's code."""
    status = 1
    try:
        function(*arguments)
        status = 0
    except BaseException as error:
        traceback.print_exc()
        if any(map(_clears_the_model, error_chain(error))):  # a framework may have wrapped it
            status = NOT_THE_MODELS_FAULT
    finally:
        os._exit(status)


def _clears_the_model(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code == NOT_THE_MODELS_FAULT
    return isinstance(error, InfrastructureError)
