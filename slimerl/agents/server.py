"""Starts the server of `worker.py` on this node, and talks to the supervisors that it forks."""

import asyncio
import contextlib
import json
import os
import pickle
import socket
import struct
import subprocess
import tempfile
from collections.abc import Mapping

from slimerl.agents import worker
from slimerl.agents.folders import remove_folder
from slimerl.agents.jobs import DRAIN_STDIN, MAX_REPORT_BYTES, READY, STOP, Job, Report, Setup
from slimerl.system.concurrency import in_thread
from slimerl.system.interpreter import start_interpreter
from slimerl.types.errors import UsageError, WorkerLost

LOAD_SECONDS = 600.0  # to import the agent's module
END_SECONDS = 30.0  # for its processes to be killed


class Supervisor:
    """Talks to one supervisor. `report` is done once all processes that the supervisor started have ended."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._job: Job | None = None
        self._may_ask = True
        self._has_answered = asyncio.Event()
        self.report = asyncio.ensure_future(self._read_report())

    def start(self, job: Job) -> None:
        self._job = job
        content = pickle.dumps(job)
        self._writer.write(struct.pack("!i", len(content)) + content)  # as multiprocessing frames a message

    async def drain_stdin(self) -> None:
        """Wait until nothing of the task, which holds the label, is left on the agent's stdin."""
        if self._may_ask and not self._has_answered.is_set():
            self._may_ask = False
            self._writer.write(DRAIN_STDIN)
        await self._has_answered.wait()

    async def stop(self) -> Report:
        """Have the agent killed if it still runs, and return the report. Its folder stays."""
        self._may_ask = False
        if not self.report.done():
            self._writer.write(STOP)
            await asyncio.wait([self.report], timeout=END_SECONDS)
        return self.report.result() if self.report.done() else Report()

    async def close(self) -> None:
        """Hang up, and wait until the agent's processes and its folder are gone."""
        self._may_ask = False
        try:
            with contextlib.suppress(OSError):  # which includes the time-out
                async with asyncio.timeout(END_SECONDS):
                    self._writer.write_eof()
                    await asyncio.shield(self.report)
                    await self._reader.read()
        finally:
            self._writer.close()
        if self._job and os.path.lexists(self._job.folder):  # the supervisor was killed
            await in_thread(remove_folder, self._job.folder)

    async def _read_report(self) -> Report:
        try:
            line = await self._reader.readline()
            self._has_answered.set()
            if line == DRAIN_STDIN:
                line = await self._reader.readline()
            return Report(**json.loads(line))
        except (ValueError, OSError):  # the supervisor was killed
            self._has_answered.set()
            return Report()


class Server:
    """Owns the server process of one agent, and starts another if that one dies."""

    def __init__(self, name: str, setup: Setup, variables: Mapping[str, str]) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.source_file = ""  # of the agent's function, if it has one
        self._name = name
        self._setup = setup
        self._variables = variables
        self._loading: asyncio.Future[None] | None = None
        self._forking = asyncio.Lock()

    def check(self) -> None:
        """Raise a UsageError if the server cannot import the agent. It blocks, and leaves no process."""
        try:
            self._wait_until_loaded(self._spawn())
        finally:
            self.close()

    async def start(self) -> None:
        """Start the server unless it runs, and wait until it has imported the agent."""
        if self._loading is None or (self._loading.done() and not self._is_running()):
            self._loading = asyncio.ensure_future(in_thread(self._wait_until_loaded, self._spawn()))
        await asyncio.shield(self._loading)

    def close(self) -> None:
        if self.process is None:
            return
        process = self.process
        self.process = None
        process.kill()  # not its group: the supervisors have their agents to kill
        process.wait()
        self._control.close()

    async def fork(self, channel: socket.socket | None = None) -> Supervisor:
        """Connect to a new supervisor. A `channel` becomes the stdin of the process that it starts.

        Supervisors are forked one at a time. An episode waits here, before its clock has started.
        """
        async with self._forking:
            await self.start()
            ours, theirs = socket.socketpair()
            descriptors = [theirs.fileno(), channel.fileno()] if channel else [theirs.fileno()]
            with theirs, contextlib.suppress(OSError):  # if the server has just died, the read below fails
                socket.send_fds(self._control, [READY], descriptors)
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=MAX_REPORT_BYTES)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(writer.close)
                if await reader.read(1) != READY:
                    raise WorkerLost(f"the process that has imported {self._name} died")
                on_failure.pop_all()
            return Supervisor(reader, writer)

    def _is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def _spawn(self) -> socket.socket:
        self.close()
        self._control, its_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(LOAD_SECONDS)
        # The setup goes by a file, since a closure may be larger than one message on that socket.
        with its_control, tempfile.TemporaryFile() as setup_file:
            pickle.dump(self._setup, setup_file)
            setup_file.flush()
            setup_file.seek(0)
            descriptors = [its_control.fileno(), setup_file.fileno()]
            self.process = start_interpreter(worker.__name__, descriptors, self._variables)
        return self._control

    def _wait_until_loaded(self, control: socket.socket) -> None:
        try:
            answer = control.recv(1 << 16)
        except OSError as error:
            answer = str(error).encode()
        if not answer.startswith(READY):
            self.close()
            cause = answer.decode(errors="replace").rstrip() or "its process died"
            raise UsageError(f"{self._name} cannot be loaded: {cause}")
        self.source_file = os.fsdecode(answer.removeprefix(READY))
