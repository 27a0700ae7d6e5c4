"""Tracks the requests that engines are working on, and aborts them."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass

from slimerl.config.options import Config
from slimerl.engine.prefill import Prefill
from slimerl.engine.resumption import ResumableRequest
from slimerl.engine.state import Scheduler
from slimerl.system.concurrency import cancel, now
from slimerl.types.engine import EngineClient
from slimerl.types.errors import EngineRefused, EnginesFailed, EngineUnavailable
from slimerl.types.generation import Completion, Request

ABORT_AGAIN_SECONDS = 0.2
POLL_SECONDS = 0.005


@dataclass(frozen=True)
class RunningRequest:
    """Describes a request that an engine has and has not yet answered."""

    id: str
    scheduler: Scheduler
    client: EngineClient  # an engine gets a new one when it restarts
    aborted: asyncio.Event  # the abort event of the request's group
    resumable: ResumableRequest | None  # None for a prefill


@dataclass(frozen=True)
class Abort:
    """Tells an engine to end one request, or all of them if `request_id` is None."""

    client: EngineClient
    request_id: str | None

    async def send(self) -> None:
        with contextlib.suppress(EngineUnavailable, EngineRefused):
            await self.client.abort(self.request_id)


class RunningRequests:
    """Sends requests to engines, and knows each one until it is answered."""

    def __init__(self, config: Config) -> None:
        # This is twice the dispatcher's timeout, so the dispatcher always cancels a call first.
        self._call_seconds = 2 * config.engine.sglang_router_request_timeout_secs
        self._abort_minutes = config.faults.distributed_timeout_minutes
        self._by_id: dict[str, RunningRequest] = {}
        self._background_aborts: set[asyncio.Task[None]] = set()
        self._prefills: set[asyncio.Task[None]] = set()

    def oldest_first(self) -> Collection[RunningRequest]:
        return self._by_id.values()

    async def send(
        self,
        request: Request,
        scheduler: Scheduler,
        aborted: asyncio.Event,
        resumable: ResumableRequest,
        after: str | None,
    ) -> Completion:
        """Return the engine's answer. It starts the request once the prefill named `after` has ended."""
        client = scheduler.engine.client
        running = RunningRequest(
            id=uuid.uuid4().hex, scheduler=scheduler, client=client, aborted=aborted, resumable=resumable
        )
        return await self._run(request, running, after)

    def start_prefill(
        self, request: Request, scheduler: Scheduler, aborted: asyncio.Event, version: int
    ) -> Prefill:
        """Send a prefill without waiting for it."""
        client = scheduler.engine.client
        running = RunningRequest(
            id=uuid.uuid4().hex, scheduler=scheduler, client=client, aborted=aborted, resumable=None
        )

        async def run() -> None:
            with contextlib.suppress(EngineUnavailable, EngineRefused):  # its followers meet the same fault
                await self._run(request, running, after=None)

        # It starts at once, so that it is sent before its followers, and no abort can miss it.
        task = asyncio.Task(run(), loop=asyncio.get_running_loop(), eager_start=True)
        self._prefills.add(task)
        task.add_done_callback(self._prefills.discard)
        can_lead = client.can_queue(request)
        return Prefill(
            id=running.id,
            scheduler=scheduler,
            client=client,
            version=version,
            can_lead=can_lead,
            answered=task,
        )

    async def close(self) -> None:
        """Cancel the prefills, and wait until the engines have been told of all that was cancelled."""
        await cancel(self._prefills)
        await self._finish_background_aborts()

    async def _run(self, request: Request, running: RunningRequest, after: str | None) -> Completion:
        """Run the request. If the caller is cancelled, the request is aborted on the engine."""
        scheduler = running.scheduler
        request = scheduler.addressed(request)
        self._by_id[running.id] = running
        scheduler.engine.loads[scheduler.dp_rank] += 1
        try:
            return await running.client.complete(request, self._call_seconds, running.id, after)
        except asyncio.CancelledError:
            self.abort_in_background(running)
            raise
        finally:
            scheduler.engine.loads[scheduler.dp_rank] -= 1
            del self._by_id[running.id]

    def abort_in_background(self, running: RunningRequest) -> None:
        task = asyncio.create_task(Abort(running.client, running.id).send())
        self._background_aborts.add(task)
        task.add_done_callback(self._background_aborts.discard)

    async def _finish_background_aborts(self) -> None:
        if self._background_aborts:
            await asyncio.wait(self._background_aborts)

    async def abort_all(self) -> None:
        """Abort every request, and wait until each has been answered."""

        def remaining() -> list[Abort]:
            busy = {running.client for running in self._by_id.values()}
            return [Abort(client, None) for client in busy]

        await self._abort_until_answered(remaining)
        await self._finish_background_aborts()

    async def abort_groups(self, aborted: asyncio.Event) -> None:
        """Abort the requests of the groups that share this event, and wait until each has been answered."""

        def remaining() -> list[Abort]:
            return [
                Abort(running.client, running.id)
                for running in self._by_id.values()
                if running.aborted is aborted
            ]

        await self._abort_until_answered(remaining)

    async def _abort_until_answered(self, remaining: Callable[[], list[Abort]]) -> None:
        """Repeat the aborts, since an abort can overtake its request. Health checks find a stuck engine."""
        deadline = now() + 60 * self._abort_minutes
        while aborts := remaining():
            if now() > deadline:
                raise EnginesFailed(
                    f"{aborts[0].client.url} did not abort its requests within "
                    f"--distributed-timeout-minutes {self._abort_minutes:g}"
                )
            await asyncio.gather(*(abort.send() for abort in aborts))
            next_round = now() + ABORT_AGAIN_SECONDS
            while remaining() and now() < next_round:
                await asyncio.sleep(POLL_SECONDS)
