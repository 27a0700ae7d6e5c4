"""The one way from a request to an engine.

It keeps a group on one engine, runs a request again when its engine dies, and carries a request across a
weight update: abort, update, and go on from the tokens so far.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from slimerl.config.options import Config
from slimerl.errors import SlimerlError
from slimerl.rollout.client import EngineClient, EngineRefused, EngineUnavailable
from slimerl.rollout.fleet import Engine, Fleet
from slimerl.rollout.health import State
from slimerl.rollout.reply import Reply

type Json = dict[str, Any]

LONGEST_BACK_OFF = 5.0


@dataclass(eq=False)
class Scope:
    """Requests that are aborted together."""

    aborted: bool = False


@dataclass(eq=False)
class Ticket:
    """Shared by the requests of one group."""

    scope: Scope = field(default_factory=Scope)
    size: int = 1  # requests that it is expected to have in flight
    engine: Engine | None = None


TICKET: ContextVar[Ticket] = ContextVar("ticket")


class Dispatcher:
    def __init__(self, fleet: Fleet, config: Config, tokenizer: Any) -> None:
        self.fleet, self.config, self.tokenizer = fleet, config, tokenizer
        self._slots = asyncio.Semaphore(config.engine.sglang_server_concurrency * len(fleet.engines))
        self._in_flight: dict[str, tuple[EngineClient, Scope]] = {}
        self._booked = dict.fromkeys(fleet.engines, 0)
        self._open = asyncio.Event()
        self._open.set()
        self._aborts: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def group(self, scope: Scope, size: int) -> AsyncIterator[None]:
        """Requests made inside belong together."""
        ticket = Ticket(scope, size)
        token = TICKET.set(ticket)
        try:
            yield
        finally:
            TICKET.reset(token)
            self._book(ticket, None)

    async def generate(self, request: Json) -> Json:
        """SGLang's /generate for one prompt in `input_ids`. meta_info also has engine and token_versions."""
        ticket, reply = TICKET.get(None) or Ticket(size=0), Reply(request)
        seconds = self.config.engine.sglang_router_request_timeout_secs
        try:
            async with self._slots, asyncio.timeout(seconds):
                await self._complete(reply, ticket)
        except TimeoutError:
            raise SlimerlError(
                f"a request did not finish within --sglang-router-request-timeout-secs {seconds:g}"
            ) from None
        return reply.result(self.tokenizer)

    async def _complete(self, reply: Reply, ticket: Ticket) -> None:
        failing_since, back_off = None, 0.05
        while not reply.finished and (engine := await self._engine_for(ticket)):
            if reply.length >= engine.max_input:
                return reply.end("length")
            try:
                part = await self._ask(engine, reply.next_request(), ticket.scope)
            except EngineUnavailable as error:
                if engine.health.state is State.DOWN:
                    failing_since = None
                    continue
                # An engine that is dying is found within the health timeout, so this one is not.
                failing_since = failing_since or time.monotonic()
                if (
                    time.monotonic() - failing_since
                    > 2 * self.config.faults.rollout_health_check_timeout + 10
                ):
                    raise SlimerlError(f"{engine.name} keeps failing a request: {error}") from None
                await asyncio.sleep(back_off := min(2 * back_off, LONGEST_BACK_OFF))
                continue
            reported = part["meta_info"].get("weight_version")
            if engine.version is not None and reported != str(engine.version):
                await self.fleet.fail(
                    engine, f"answered with weight version {reported}, not {engine.version}"
                )
                continue
            reply.extend(part, engine.name, self.fleet.version)
            if not reply.finished and self._open.is_set():
                await asyncio.sleep(0.05)  # an abort that is not ours must not make us spin

    async def _engine_for(self, ticket: Ticket) -> Engine | None:
        """None if the request is aborted."""
        seconds = self.config.faults.engine_start_timeout
        deadline = time.monotonic() + seconds
        while not ticket.scope.aborted:
            if not self._open.is_set():
                await self._open.wait()
            elif ticket.engine and ticket.engine.health.state is State.SERVING:
                return ticket.engine
            elif serving := self.fleet.serving():
                self._book(ticket, min(serving, key=lambda engine: (self._booked[engine], engine.load)))
            else:
                try:
                    await asyncio.wait_for(self.fleet.changed.wait(), deadline - time.monotonic())
                except TimeoutError:
                    raise SlimerlError(
                        f"no engine came back within --engine-start-timeout {seconds:g} s"
                    ) from None
        return None

    def _book(self, ticket: Ticket, engine: Engine | None) -> None:
        if ticket.engine:
            self._booked[ticket.engine] -= ticket.size
        if engine:
            self._booked[engine] += ticket.size
        ticket.engine = engine

    async def _ask(self, engine: Engine, request: Json, scope: Scope) -> Json:
        rid, client = uuid.uuid4().hex, engine.client
        self._in_flight[rid] = client, scope
        engine.load += 1
        try:
            return await client.call(
                "/generate", request | {"rid": rid}, self.config.engine.sglang_router_request_timeout_secs
            )
        except asyncio.CancelledError:  # or the engine would decode it to the end
            task = asyncio.create_task(_abort(client, {"rid": rid}))
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)
            raise
        finally:
            engine.load -= 1
            del self._in_flight[rid]

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """No request is on any engine."""
        self._open.clear()
        try:
            await self._drain(
                lambda: [(client, {"abort_all": True}) for client in {c for c, _ in self._in_flight.values()}]
            )
            yield
        finally:
            self._open.set()

    async def abort(self, scope: Scope) -> None:
        """Its requests return what they have so far."""
        scope.aborted = True
        await self._drain(
            lambda: [(client, {"rid": rid}) for rid, (client, s) in self._in_flight.items() if s is scope]
        )

    async def _drain(self, aborts: Callable[[], list[tuple[EngineClient, Json]]]) -> None:
        """Again and again, since an abort can overtake its request. A stuck engine ends by its health check."""
        async with asyncio.timeout(self.config.faults.distributed_timeout_minutes * 60):
            while pending := aborts():
                await asyncio.gather(*(_abort(client, body) for client, body in pending), *self._aborts)
                for _ in range(20):
                    await asyncio.sleep(0.01 if aborts() else 0)

    async def close(self) -> None:
        await asyncio.gather(*self._aborts)


async def _abort(client: EngineClient, body: Json) -> None:
    with contextlib.suppress(EngineUnavailable, EngineRefused):
        await client.call("/abort_request", body, seconds=5)
