"""Chooses the node for each episode of an agent, runs it there, and tells how it ended."""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slimerl.agents.commands import check_command
from slimerl.agents.host import AgentHost, PackedAgent, agent_server
from slimerl.agents.jobs import MAX_REWARD_BYTES, NOT_THE_MODELS_FAULT, Report, Task
from slimerl.agents.session import Session
from slimerl.agents.shared import SharedWorker
from slimerl.system.concurrency import cancel
from slimerl.system.interpreter import pack_function
from slimerl.system.nodes import own_cpus
from slimerl.system.spread import Spread, Station, closing_on_failure
from slimerl.types.credentials import without_secrets, without_secrets_inside
from slimerl.types.errors import EpisodeFailed, UsageError, WorkerLost
from slimerl.types.nodes import Node, Nodes
from slimerl.types.numeric import is_number

SHOWN_CHARACTERS = 2000
SHORTEST_WAIT = 0.1  # seconds between two looks at the clock of an episode that is nearly out of time
NODE_SECONDS = 120.0  # how long the first rollout waits for other nodes to load the agent
UNREACHABLE = "http://127.0.0.1:0"

_numbers = itertools.count()  # of episodes


@dataclass(frozen=True, kw_only=True)
class AgentProgram:
    """Says what runs an episode: a function, a shell command or a long-lived worker."""

    name: str
    function: Callable[[Task], Any] | None = None
    command: str | None = field(default=None, repr=False)  # its words may hold a secret
    worker: SharedWorker | None = None

    def pack(self, deterministic: bool = False) -> PackedAgent:
        return PackedAgent(
            name=self.name,
            function=None if self.function is None else pack_function(self.name, self.function),
            command=self.command,
            worker=self.worker,
            worker_source=Path(self.worker.file).read_text(encoding="utf-8") if self.worker else "",
            deterministic=deterministic,
        )


@dataclass(frozen=True)
class AgentResult:
    """Holds the reward and the output of an agent that ended without an error."""

    reward: Any  # a number, a dict or None
    output: str  # the end of what it printed


class AgentRun:
    """Runs one try at an episode, on one node. With `alone`, it gets a long-lived worker to itself."""

    def __init__(
        self, program: AgentProgram, station: Station[AgentHost], episode_timeout: float, alone: bool
    ) -> None:
        self.folder = ""  # on its node, once it has started
        self._program = program
        self._host = station.resident
        self._episode_timeout = episode_timeout
        self._alone = alone
        self._number = next(_numbers)
        self._is_drained = False

    async def run(self, task: Task, session: Session, is_sealed: bool) -> AgentResult:
        """Run the episode, or raise EpisodeFailed or WorkerLost. `release` must follow, however it ends.

        Only the session's `environment_time` counts against --episode-timeout.
        """
        self.folder = await self._host.call(AgentHost.open, self._number, self._alone)
        if self._program.command and not is_sealed:
            # Stdin holds the label. It is emptied before the first reply, so the model's programs find none.
            session.before_reply = self._drain_stdin
        session.start_clock()
        running = asyncio.ensure_future(self._host.call(AgentHost.run, self._number, task, is_sealed))
        try:
            while not running.done() and session.environment_time() < self._episode_timeout:
                left = self._episode_timeout - session.environment_time()
                await asyncio.wait([running], timeout=max(left, SHORTEST_WAIT))
            in_time = running.done()
            if not in_time:
                await self._host.call(AgentHost.stop, self._number)
            report = await running
        finally:
            await cancel([running])
        return self._result(report if in_time else replace(report, status=None), is_sealed)

    async def release(self) -> None:
        """Kill all of the agent's processes that are left, and remove its folder."""
        await asyncio.shield(self._release())  # or a cancellation might overtake the call to its node

    async def _release(self) -> None:
        with contextlib.suppress(WorkerLost):
            await self._host.call(AgentHost.release, self._number)

    async def _drain_stdin(self) -> None:
        if self._is_drained:
            return
        try:
            await self._host.call(AgentHost.drain_stdin, self._number)
        except WorkerLost as error:  # to the endpoint, this is a client that has gone
            raise ConnectionError(str(error)) from None
        self._is_drained = True

    def _result(self, report: Report, is_sealed: bool) -> AgentResult:
        endings = [_tail(report.stdout), _tail(report.stderr)]
        output = "\n".join(ending for ending in endings if ending)
        if report.status is None:
            raise EpisodeFailed("timeout", f"it ran past --episode-timeout {self._episode_timeout:g}", output)
        if report.status == NOT_THE_MODELS_FAULT:
            raise EpisodeFailed("infrastructure", "it said that the fault is not the model's", output)
        if report.status < 0:
            raise EpisodeFailed("crash", f"it was killed ({signal.strsignal(-report.status)})", output)
        if report.status > 0:
            raise EpisodeFailed("crash", f"it ended with status {report.status}", output)
        return AgentResult(None if is_sealed else self._reward(report.reward, output), output)

    def _reward(self, line: str | None, output: str) -> Any:
        source = "its last line" if self._program.command else "what it returned"
        if line is None:
            problem = f"{source} is longer than the limit for a reward, {MAX_REWARD_BYTES >> 20} MiB of JSON"
            raise EpisodeFailed("no_reward", problem, output)
        with contextlib.suppress(ValueError, RecursionError):
            reward = json.loads(line)
            if reward is None or isinstance(reward, dict):
                return without_secrets_inside(reward)
            if is_number(reward):
                return float(reward)
        shown = without_secrets(line)
        problem = f"{source}, {shown!r:.100}, is not a finite number, a JSON object or null"
        raise EpisodeFailed("no_reward", problem, output)


@contextlib.asynccontextmanager
async def agent_hosts(
    agent: PackedAgent, nodes: Nodes, url_from: Callable[[Node], Awaitable[str]]
) -> AsyncIterator[Spread[AgentHost]]:
    """Load the agent on the driver's node, and then on each other node that can run it."""
    home = await _start_host(agent, url_from, None, nodes.home)
    hosts = Spread(agent.name, nodes, home, functools.partial(_start_host, agent, url_from, home))
    try:
        await hosts.wait_for_nodes(NODE_SECONDS)
        yield hosts
    finally:
        await hosts.close()


async def _start_host(
    agent: PackedAgent,
    url_from: Callable[[Node], Awaitable[str]],
    home: Station[AgentHost] | None,
    node: Node,
) -> Station[AgentHost]:
    host = await node.place(AgentHost, agent, await url_from(node), node.cpus or own_cpus())
    async with closing_on_failure(host):
        if home:
            await host.call(AgentHost.check, await home.resident.call(AgentHost.digests))
        await host.call(AgentHost.start)
    return Station(node=node, resident=host, share=node.cpus)


def check_agent(program: AgentProgram) -> None:
    """Refuse a function that cannot be imported, a command that no shell can start, or a missing worker."""
    if program.command:
        check_command(program.name, program.command)
    elif program.worker:
        _check_worker(program.name, program.worker)
    else:
        agent_server(program.pack(), UNREACHABLE).check()


def _check_worker(name: str, worker: SharedWorker) -> None:
    if not shutil.which(os.path.expanduser(worker.python)):
        raise UsageError(f"{name}: there is no program {worker.python}")
    if not os.path.isfile(worker.file):
        raise UsageError(f"{name}: there is no file {worker.file}")
    if worker.episodes_at_once < 1:
        raise UsageError(f"{name}: episodes_at_once must be at least 1")


def _tail(text: str) -> str:
    return without_secrets(text).strip()[-SHOWN_CHARACTERS:]
