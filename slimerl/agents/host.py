"""Runs the episodes of one agent on one node. The driver calls it, in its own process or through Ray.

An episode is opened, run, perhaps stopped, and released. Its folder lasts until the release.
"""

import asyncio
import os
import signal
from dataclasses import dataclass, field, replace

from yarl import URL

from slimerl.agents.commands import check_command, episode_job, scripts_of
from slimerl.agents.folders import new_folder_name
from slimerl.agents.jobs import Report, Setup, Task, client_variables
from slimerl.agents.programs import PROGRAM_DEFAULTS
from slimerl.agents.server import Server, Supervisor
from slimerl.agents.shared import SharedEpisode, SharedWorker, SharedWorkers
from slimerl.system.concurrency import cancel, in_thread
from slimerl.system.keys import variables_without_keys
from slimerl.system.nodes import check_same_files, file_digests
from slimerl.types.errors import UsageError, WorkerLost
from slimerl.types.nodes import SHUTDOWN_SECONDS

CONNECT_SECONDS = 10.0
# How a process that is killed from outside ends, and how a shell reports that.
KILLED = (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGKILL, 128 + signal.SIGTERM)


@dataclass(frozen=True, kw_only=True)
class PackedAgent:
    """Holds all that a node needs to run an agent."""

    name: str
    function: bytes | None = None
    command: str | None = field(default=None, repr=False)
    worker: SharedWorker | None = None
    worker_source: str = ""
    deterministic: bool = False


class ForkedEpisode:
    """Holds the supervisor of one episode."""

    def __init__(self, supervisor: Supervisor, server: Server, command: str | None) -> None:
        self._root = new_folder_name()
        self.folder = os.path.join(self._root, "work")
        self.drain_stdin = supervisor.drain_stdin
        self.close = supervisor.close
        self._supervisor = supervisor
        self._server_process = server.process
        self._command = command

    def start(self, task: Task, is_sealed: bool) -> asyncio.Future[Report]:
        self._supervisor.start(episode_job(self._command, task, self._root, is_sealed))
        return self._supervisor.report

    async def stop(self) -> Report:
        """Kill the agent if it still runs, and return the report.

        A node that shuts down may lose its agents first, and that must not look like their crash.
        """
        report = await self._supervisor.stop()
        if report.status in KILLED:
            await asyncio.sleep(SHUTDOWN_SECONDS)
            if self._server_process is None or self._server_process.poll() is not None:
                raise WorkerLost("it was killed together with the process that started it")
        return report


@dataclass(frozen=True)
class _Entry:
    opening: asyncio.Future[ForkedEpisode | SharedEpisode]
    stopped: asyncio.Future[None] = field(default_factory=asyncio.Future)


class AgentHost:
    """Owns one agent's processes on this node. `url` reaches the endpoint from here, and has no /v1."""

    def __init__(self, agent: PackedAgent, url: str, cpus: int) -> None:
        self._agent = agent
        self._url = url
        self._server = agent_server(agent, url)
        self._workers = None
        if agent.worker:
            self._workers = SharedWorkers(agent.name, self._server, agent.worker, agent.worker_source, cpus)
        self._entries: dict[int, _Entry] = {}
        self._released_early: set[int] = set()  # calls through Ray may overtake each other

    async def start(self) -> None:
        """Load the agent, or raise a UsageError."""
        await self._server.start()
        if self._workers:
            await self._workers.start()

    async def digests(self) -> dict[str, str]:
        """Return the digests of the files that the agent is known to consist of."""
        command = self._agent.command
        return file_digests(scripts_of(command) if command else [self._server.source_file])

    async def check(self, digests: dict[str, str]) -> None:
        """Raise a UsageError if this node cannot reach the endpoint, or lacks the driver's files."""
        command = self._agent.command
        check_same_files(digests, must_exist=command is not None)  # a closure needs no file
        if command:
            await in_thread(check_command, self._agent.name, command)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(URL(self._url).host, URL(self._url).port)
        except OSError as error:
            raise UsageError(
                f"it cannot connect to {self._url}: {str(error) or 'no answer'}. "
                "Name an address and a port that it can reach with --agent-host and --agent-port"
            ) from None
        writer.close()

    async def open(self, number: int, alone: bool) -> str:
        """Wait until the episode has its process, and return the path of its folder."""
        if number in self._released_early:
            raise WorkerLost("the episode was released")
        entry = _Entry(asyncio.ensure_future(self._open(number, alone)))
        self._entries[number] = entry
        return (await entry.opening).folder

    async def run(self, number: int, task: Task, is_sealed: bool) -> Report:
        """Run the episode until it ends or is stopped. Raises WorkerLost if its worker dies."""
        entry = self._entries[number]
        episode = entry.opening.result()
        task = replace(task, base_url=f"{self._url}/v1", folder=episode.folder)
        ended = episode.start(task, is_sealed)
        waits: list[asyncio.Future[object]] = [ended, entry.stopped]  # type: ignore[list-item]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return await episode.stop()

    async def drain_stdin(self, number: int) -> None:
        if number in self._entries:
            await self._entries[number].opening.result().drain_stdin()

    async def stop(self, number: int) -> None:
        self._entries[number].stopped.set_result(None)

    async def release(self, number: int) -> None:
        """End whatever is left of the episode, and remove its folder."""
        entry = self._entries.pop(number, None)
        if entry is None:
            self._released_early.add(number)
            return
        await cancel([entry.opening])
        if not entry.opening.cancelled() and not entry.opening.exception():
            await entry.opening.result().close()

    async def close(self) -> None:
        try:
            if self._workers:
                await self._workers.close()
            await asyncio.gather(*map(self.release, list(self._entries)))
        finally:
            self._server.close()

    async def _open(self, number: int, alone: bool) -> ForkedEpisode | SharedEpisode:
        if self._workers:
            return await self._workers.open(number, alone)
        return ForkedEpisode(await self._server.fork(), self._server, self._agent.command)


def agent_server(agent: PackedAgent, url: str) -> Server:
    """Return the agent's server for this node, not yet started."""
    setup = Setup(
        packed_function=agent.function,
        command=agent.worker.command() if agent.worker else agent.command,
        deterministic=agent.deterministic,
    )
    return Server(agent.name, setup, _variables(url, agent.deterministic))


def _variables(url: str, deterministic: bool) -> dict[str, str]:
    """Return the server's variables.

    A client that is made on import finds our address in them, so no prompt goes to a vendor by accident.
    """
    variables = PROGRAM_DEFAULTS | variables_without_keys()
    variables.pop("ANTHROPIC_AUTH_TOKEN", None)  # a client would prefer it to the episode's key
    for name, other_spelling in (("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")):
        hosts = os.environ.get(name) or os.environ.get(other_spelling)
        variables[name] = _with_host(hosts, str(URL(url).host))
    if deterministic:
        variables.setdefault("PYTHONHASHSEED", "0")  # which fixes the order of a set of strings
    variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    return variables | client_variables(url, "no-episode")


def _with_host(hosts: str | None, host: str) -> str:
    """Add a host to the value of NO_PROXY."""
    if hosts == "*":
        return hosts
    return f"{hosts},{host}" if hosts else host
