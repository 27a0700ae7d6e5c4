"""Runs the server of agents: a fresh interpreter that imports the agent's function.

It forks a supervisor for each episode. If a supervisor is killed, the server inherits its processes and kills
them.
"""

import contextlib
import gc
import importlib
import inspect
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any

from slimerl.agents import processes
from slimerl.agents.jobs import READY, Setup, Task
from slimerl.agents.supervisor import Agent, exit_after, seed_generators, supervise

# What a client library imports at its first request. Done once here, it costs an episode nothing.
LATE_IMPORTS = {
    "openai": ["openai.resources"],
    "anthropic": ["anthropic.resources"],
    "httpx": ["httpcore", "anyio._backends._asyncio"],
}


def serve(control_fd: int, setup_fd: int) -> None:
    """Run the server. It reads its Setup from a file, and then gets a socket for each episode."""
    control = socket.socket(fileno=control_fd)
    control.set_inheritable(False)
    try:
        with open(setup_fd, "rb") as setup_file:
            setup: Setup = pickle.load(setup_file)
        if setup.deterministic:
            importlib.import_module("numpy.random")  # so that it is seeded for an agent that imports it late
            seed_generators(0)  # for what the module draws on import
        function = _load(setup.packed_function) if setup.packed_function else None
    except BaseException:
        control.send(traceback.format_exc()[-4000:].encode(errors="replace"))
        return
    agent = Agent(function=function, command=setup.command, deterministic=setup.deterministic)
    control.send(READY + os.fsencode(_source_file(function)))
    gc.freeze()  # or each process's first collection would copy the pages that they share
    supervisors = processes.Supervisors()
    while True:
        _, sockets, _, _ = socket.recv_fds(control, bufsize=1, maxfds=2)
        if not sockets:  # the owner has gone
            return
        if not supervisors.fork():
            control.close()
            exit_after(supervise, agent, *sockets)
        for descriptor in sockets:
            os.close(descriptor)


def _load(packed_function: bytes) -> Callable[[Task], Any]:
    function = pickle.loads(packed_function)
    try:
        inspect.signature(function).bind("task")
    except TypeError as error:
        raise TypeError(f"it must be callable as (task): {error}") from None
    for library, modules in LATE_IMPORTS.items():
        if library not in sys.modules:
            continue
        for module in modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
    return function


def _source_file(function: Callable[[Task], Any] | None) -> str:
    code = getattr(function, "__code__", None)
    return code.co_filename if code else ""
