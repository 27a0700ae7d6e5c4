"""Keeps the long-lived workers of one agent on this node, and gives each episode a place in one.

A worker runs `shared_main.py` under a supervisor. When the worker ends, the supervisor kills every process
that the worker started.
"""

import asyncio
import contextlib
import json
import os
import shlex
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from slimerl.agents import shared_main
from slimerl.agents.folders import make_folder, new_folder_name, remove_folder
from slimerl.agents.jobs import MAX_REPORT_BYTES, MAX_REWARD_BYTES, Job, Report, Task, json_line
from slimerl.agents.server import END_SECONDS, LOAD_SECONDS, Server, Supervisor
from slimerl.system.concurrency import in_thread
from slimerl.types.credentials import MASK
from slimerl.types.errors import UsageError, WorkerLost

STOP_SECONDS = 30.0  # for a cancelled episode to clean up
EXIT_SECONDS = 10.0  # for a worker to cancel its episodes and leave `setup`
SHOWN_CHARACTERS = 4000


@dataclass(frozen=True, kw_only=True)
class SharedWorker:
    """Describes a long-lived process that runs many episodes at once, in any Python environment.

    `file` defines `setup(settings)`, an async context manager that yields `async episode(task)`.
    """

    python: str | Path
    file: str | Path
    settings: Any = field(default=None, repr=False)  # JSON
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    episodes_at_once: int = 64

    def command(self) -> str:
        """Return the shell command that starts a worker on this node."""
        python = os.path.expanduser(self.python)
        return shlex.join(["exec", python, "-u", shared_main.__file__])

    def own_variables(self) -> dict[str, str | None]:
        """Return the variables in which a worker differs from the job. None removes one."""
        variables: dict[str, str | None] = dict.fromkeys(("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV"))
        folder = os.path.dirname(os.path.expanduser(self.python))
        if folder:
            variables["PATH"] = os.path.abspath(folder) + os.pathsep + os.environ.get("PATH", os.defpath)
        package = str(Path(__file__).parents[1])  # a worker can load `slimerl.sandbox` from there
        return variables | dict(self.variables) | {"SLIMERL_PACKAGE": package}


class _Worker:
    """Talks to one worker. `life` is done once the worker has ended, and its result describes how."""

    def __init__(self, server: Server, spec: SharedWorker, source: str) -> None:
        self.folder = new_folder_name()
        self.episodes = 0  # how many have a place in this worker
        self.is_ending = False
        self._is_ready = asyncio.Event()
        self._reports: dict[int, asyncio.Future[Report]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._serving = asyncio.ensure_future(self._serve(server, spec, source))
        self._supervisor: Supervisor | None = None
        self.life = asyncio.ensure_future(self._live())

    async def wait_until_ready(self) -> None:
        """Wait until the worker has entered `setup`, or raise WorkerLost."""
        await self._unless_it_ends(asyncio.ensure_future(self._is_ready.wait()))

    async def run(self, number: int, task: Task) -> Report:
        self._reports[number] = asyncio.Future()
        self._send({"run": number, "task": asdict(task)})
        try:
            return await self._unless_it_ends(self._reports[number])
        finally:
            del self._reports[number]

    def stop(self, number: int) -> None:
        self._send({"stop": number})

    async def close(self) -> None:
        self.is_ending = True
        self._serving.cancel()
        await asyncio.shield(self.life)

    async def _unless_it_ends[T](self, result: asyncio.Future[T]) -> T:
        try:
            waits: list[asyncio.Future[Any]] = [result, self.life]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise WorkerLost(self.life.result())
            return result.result()
        finally:
            result.cancel()

    async def _live(self) -> str:
        await asyncio.wait([self._serving])
        self.is_ending = True
        problem = "was ended" if self._serving.cancelled() else self._serving.result()
        if self._writer:
            self._writer.close()
        if not self._supervisor:
            return f"its worker {problem}"
        await self._supervisor.close()
        report = await self._supervisor.stop()
        status = "" if report.status is None else f" (status {report.status})"
        output = "\n".join(filter(None, (report.stdout.strip(), report.stderr.strip())))[-SHOWN_CHARACTERS:]
        return f"its worker {problem}{status}. The end of its output:\n{output}"

    async def _serve(self, server: Server, spec: SharedWorker, source: str) -> str:
        """Start the worker and read its reports. Return a phrase that says why it ended, such as "died"."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=MAX_REPORT_BYTES)
                self._supervisor = await server.fork(theirs)
            job = Job(folder=self.folder, variables=spec.own_variables(), exit_seconds=EXIT_SECONDS)
            self._supervisor.start(job)
            start = {"source": source, "folder": self.folder, "settings": spec.settings}
            self._send(start | {"max_reward_bytes": MAX_REWARD_BYTES, "stop_seconds": STOP_SECONDS})
            if not await asyncio.wait_for(reader.readline(), LOAD_SECONDS):
                return "did not start"
            self._is_ready.set()
            return await self._read_reports(reader)
        except TimeoutError:
            return f"did not start within {LOAD_SECONDS:g} s"
        except (WorkerLost, UsageError, OSError, ValueError) as error:
            return f"failed: {error}"

    async def _read_reports(self, reader: asyncio.StreamReader) -> str:
        async for line in reader:
            message = json.loads(line)
            waiting = self._reports.get(message["episode"])
            if waiting and not waiting.done():
                waiting.set_result(Report(**message["report"]))
            if message.get("stuck"):
                return "was killed, since another episode in it did not end when it was cancelled"
        return "died"

    def _send(self, message: dict[str, Any]) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(json_line(message))


class SharedEpisode:
    """Holds one episode's place in a worker. Closing `exits` frees the place."""

    def __init__(self, worker: _Worker, number: int, exits: contextlib.AsyncExitStack) -> None:
        self.folder = new_folder_name(worker.folder)
        self._worker = worker
        self._number = number
        self._exits = exits
        self._running: asyncio.Future[Report] | None = None

    def start(self, task: Task, is_sealed: bool) -> asyncio.Future[Report]:
        if not self._worker.is_ending:  # or its folder may be gone already
            make_folder(self.folder)
        self._running = asyncio.ensure_future(self._run(task))
        return self._running

    async def drain_stdin(self) -> None:
        """Do nothing, since the task does not come by stdin."""

    async def stop(self) -> Report:
        """Cancel the episode, and return its report. A worker that does not even answer is killed."""
        assert self._running
        if not self._running.done():
            self._worker.stop(self._number)
            await asyncio.wait([self._running], timeout=STOP_SECONDS + END_SECONDS)
        if not self._running.done():
            await self._worker.close()  # any of its episodes may be blocking the loop, so all run again
        return await self._running

    async def close(self) -> None:
        async with self._exits:
            if self._running:
                with contextlib.suppress(WorkerLost):
                    await self.stop()
                await in_thread(remove_folder, self.folder)

    async def _run(self, task: Task) -> Report:
        report = await self._worker.run(self._number, task)
        reward = report.reward and report.reward.replace(task.api_key, MASK)
        return replace(report, reward=reward, stderr=report.stderr.replace(task.api_key, MASK))


class SharedWorkers:
    """Starts workers as they are needed, up to one for each CPU."""

    def __init__(self, name: str, server: Server, spec: SharedWorker, source: str, cpus: int) -> None:
        self._name = name
        self._server = server
        self._spec = spec
        self._source = source
        self._shared: list[_Worker] = []
        self._living: set[_Worker] = set()
        self._places = asyncio.Semaphore(cpus * spec.episodes_at_once)
        self._places_alone = asyncio.Semaphore(cpus)

    async def start(self) -> None:
        """Start the first worker, or raise a UsageError."""
        try:
            await self._with_room().wait_until_ready()
        except WorkerLost as error:
            raise UsageError(f"{self._name} cannot be loaded: {error}") from None

    async def open(self, number: int, alone: bool) -> SharedEpisode:
        """Wait for a place in a worker. An episode that runs `alone` gets a new worker for itself."""
        async with contextlib.AsyncExitStack() as exits:
            await exits.enter_async_context(self._places_alone if alone else self._places)
            worker = self._new_worker() if alone else self._with_room()
            if alone:
                exits.push_async_callback(worker.close)
            worker.episodes += 1
            exits.callback(_leave, worker)
            await worker.wait_until_ready()
            return SharedEpisode(worker, number, exits.pop_all())

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._living))

    def _with_room(self) -> _Worker:
        self._shared = [worker for worker in self._shared if not worker.is_ending]
        if all(worker.episodes >= self._spec.episodes_at_once for worker in self._shared):
            self._shared.append(self._new_worker())
        return min(self._shared, key=lambda worker: worker.episodes)

    def _new_worker(self) -> _Worker:
        worker = _Worker(self._server, self._spec, self._source)
        self._living.add(worker)
        worker.life.add_done_callback(lambda _: self._living.discard(worker))
        return worker


def _leave(worker: _Worker) -> None:
    worker.episodes -= 1
