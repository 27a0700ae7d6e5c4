"""The processes that run agents.

One fresh interpreter imports the agent's function, and forks a supervisor for each episode. That forks the
agent, drains its output, and kills all that it started once it ends or the driver hangs up.
"""

import asyncio
import contextlib
import ctypes
import gc
import importlib
import inspect
import json
import os
import pickle
import selectors
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

import psutil

from slimerl.types.credentials import MASK

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
KEPT_BYTES = 1 << 16  # of the end of each pipe, so also the longest reward
# What a client library imports at its first request. Done once here, it costs an episode nothing.
LATE_IMPORTS = {
    "openai": ["openai.resources"],
    "anthropic": ["anthropic.resources"],
    "httpx": ["httpcore", "anyio._backends._asyncio"],
}


@dataclass(frozen=True)
class Task:
    prompt: Any  # the row's own text or messages
    label: Any
    metadata: dict[str, Any]
    base_url: str
    api_key: str = field(repr=False)
    model: str


def client_variables(url: str, key: str) -> dict[str, str]:
    """`url` has no /v1, which Anthropic's client adds itself."""
    openai = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": key}
    return openai | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}


def serve(control_fd: int) -> None:
    """The driver sends a loader, a function's path and a command, and then a socket for each episode."""
    del sys.argv[1:]
    control = socket.socket(fileno=control_fd)
    control.set_inheritable(False)
    try:
        load, path, command = pickle.loads(control.recv(1 << 20))
        agent = _load(load, path) if path else command
    except BaseException:
        control.send(traceback.format_exc()[-4000:].encode(errors="replace"))
        return
    control.send(b"\0")
    gc.freeze()  # or each process's first collection would copy the pages that they share
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the supervisors
    while sockets := socket.recv_fds(control, 1, 1)[1]:
        if not os.fork():
            control.close()
            _exit_after(_supervise, agent, Connection(sockets[0]))
        os.close(sockets[0])


def _load(load: Callable[[str], Any], path: str) -> Callable[[Task], Any]:
    function = load(path)
    try:
        inspect.signature(function).bind("task")
    except TypeError as error:
        raise TypeError(f"it must be callable as (task): {error}") from None
    for library, modules in LATE_IMPORTS.items():
        for module in modules if library in sys.modules else ():
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
    return function


def _supervise(agent: Any, driver: Connection) -> None:
    with contextlib.suppress(ConnectionError, EOFError):  # the driver has gone
        os.write(driver.fileno(), b"\0")
        task: Task = driver.recv()
        report = json.dumps(_run(agent, task, driver))
        with open(driver.fileno(), "w", closefd=False) as stream:
            stream.write(report.replace(task.api_key, MASK))


def _run(agent: Any, task: Task, driver: Connection) -> dict[str, Any]:
    """The agent's exit status, or None if it was stopped, and the end of each pipe."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # a daemon that the agent leaves behind becomes our child
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    pipes = {name: os.pipe() for name in ("stdout", "stderr", "returned")}
    if not (pid := os.fork()):
        driver.close()
        _exit_after(_become_agent, agent, task, *(end for _, end in pipes.values()))
    tails = {end: bytearray() for end, _ in pipes.values()}
    try:
        with selectors.PollSelector() as selector:
            for end in tails:
                os.set_blocking(end, False)
            for end in (*tails, woken, driver.fileno()):
                selector.register(end, selectors.EVENT_READ)
            while (status := _status(pid)) is None:
                ready = [key.fd for key, _ in selector.select()]
                if driver.fileno() in ready:
                    break
                for end in ready:
                    _drain(end, tails.get(end, bytearray()))
    finally:
        _kill_descendants(pid)
    for end, tail in tails.items():
        while _drain(end, tail):
            continue
    outputs = {name: tails[end].decode(errors="replace") for name, (end, _) in pipes.items()}
    return outputs | {"status": status}


def _become_agent(agent: Any, task: Task, stdout: int, stderr: int, returned: int) -> None:
    os.setsid()
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.environ.update(client_variables(task.base_url.removesuffix("/v1"), task.api_key))
    if isinstance(agent, str):
        with tempfile.TemporaryFile("w+") as stdin:  # a pipe would block on an agent that does not read it
            _dump(asdict(task), stdin)
            stdin.seek(0)
            os.dup2(stdin.fileno(), 0)
        for number in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
        ):  # Python ignores these, and a shell would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execv("/bin/sh", ["sh", "-c", agent])
    if generator := sys.modules.get("numpy.random"):  # or all episodes would draw the same numbers
        generator.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    result = agent(task)
    with open(returned, "w") as stream:
        _dump(asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result, stream)


async def _awaited(result: Any) -> Any:
    return await result


def _dump(value: Any, stream: IO[str]) -> None:
    stream.write(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)) + "\n")


def _status(pid: int) -> int | None:
    """Of a child that has ended. It is not reaped, so its process group cannot become another's."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return ended and (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)


def _drain(end: int, tail: bytearray) -> bool:
    try:
        tail += os.read(end, KEPT_BYTES)
    except BlockingIOError:  # it never ends, since we hold the other end too
        return False
    del tail[:-KEPT_BYTES]
    return True


def _kill_descendants(agent: int) -> None:
    os.kill(agent, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(agent, signal.SIGKILL)
    os.waitpid(agent, 0)
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:  # some have left its process group
                for child in psutil.Process().children():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                os.wait()


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _exit_after(function: Callable[..., None], *arguments: Any) -> NoReturn:
    """A forked process must never return into its parent's code."""
    status = 1
    try:
        function(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
