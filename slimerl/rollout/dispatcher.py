"""The one way from a request to an engine.

It keeps a group on one engine, runs a request again when its engine dies, and carries a request across a
weight update: abort, update, and go on from the tokens so far.
"""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from slimerl.concurrency import watched
from slimerl.config.options import Config
from slimerl.errors import EnginesFailed
from slimerl.event_loop import now
from slimerl.rollout.client import EngineClient, EngineRefused, EngineUnavailable
from slimerl.rollout.fleet import Engine, Fleet
from slimerl.rollout.health import State
from slimerl.rollout.reply import Json, Reply
from slimerl.rollout.stops import end_tokens

FIRST_BACK_OFF, LONGEST_BACK_OFF = 0.05, 5.0
RETRY_MARGIN = 10.0  # seconds of retries beyond the time in which a dying engine is found
ABORT_AGAIN_AFTER = 0.2
WORTH_PREFILLING = 16  # prompt tokens; a shorter one is not worth a round trip


@dataclass(eq=False)
class Scope:
    """Requests that are aborted together."""

    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def aborted(self) -> bool:
        return self.ended.is_set()


@dataclass(eq=False)
class Ticket:
    """Shared by the requests of one group."""

    scope: Scope = field(default_factory=Scope)
    size: int = 0  # trajectories still being generated
    engine: Engine | None = None
    prefilled: tuple[EngineClient, int] | None = None  # the engine's life and weights that cached the prompt
    prefilling: asyncio.Lock = field(default_factory=asyncio.Lock)


TICKET: ContextVar[Ticket] = ContextVar("ticket")


class Dispatcher:
    def __init__(self, fleet: Fleet, config: Config, tokenizer: Any) -> None:
        self.fleet, self.config, self.tokenizer = fleet, config, tokenizer
        self.end_tokens = end_tokens(config.model.hf_checkpoint, tokenizer)
        concurrency = config.engine.sglang_server_concurrency
        self._slots = {engine: asyncio.Semaphore(concurrency) for engine in fleet.engines}
        self._places = concurrency * len(fleet.engines)  # for more trajectories
        self._door, self._place_freed = asyncio.Lock(), asyncio.Event()
        self._booked = dict.fromkeys(fleet.engines, 0)
        self._in_flight: dict[str, tuple[EngineClient, Scope]] = {}
        self._aborts: set[asyncio.Task[None]] = set()
        self._open = asyncio.Event()
        self._open.set()
        self._spare_seeds = itertools.count(config.data.rollout_seed + 2**20)  # above any place in a group

    @property
    def seeded(self) -> bool:
        """Requests without seeds of their own would then all draw the same tokens."""
        return any(engine.seeded for engine in self.fleet.engines)

    @contextlib.asynccontextmanager
    async def group(self, scope: Scope, size: int) -> AsyncIterator[Ticket]:
        """Requests made inside belong together.

        Groups enter in order, as places come free. So a prompt is prefilled just before it is needed, and
        a slow engine gets fewer groups.
        """
        async with self._door:
            while size and self._places <= 0 and not scope.aborted:
                self._place_freed.clear()
                await self._place_freed.wait()
            self._places -= size
        ticket = Ticket(scope, size)
        token = TICKET.set(ticket)
        try:
            yield ticket
        finally:
            self.leave(ticket, ticket.size)
            TICKET.reset(token)

    def leave(self, ticket: Ticket, count: int = 1) -> None:
        """That many of the group's trajectories need no engine any more."""
        count = min(count, ticket.size)
        ticket.size -= count
        if ticket.engine:
            self._booked[ticket.engine] -= count
        self._places += count
        self._place_freed.set()

    async def generate(self, request: Json, earlier: int = 0) -> Json:
        """SGLang's /generate for one prompt in `input_ids`. meta_info also has engine and token_versions.

        The last `earlier` of the ids began this same reply: stop strings and the text include them.
        """
        sampling = request.get("sampling_params") or {}
        if self.seeded and sampling.get("sampling_seed") is None:  # a plug-in's own request
            request = request | {"sampling_params": sampling | {"sampling_seed": next(self._spare_seeds)}}
        reply = Reply(request, self.tokenizer, self.end_tokens, earlier)
        seconds = self.config.engine.sglang_router_request_timeout_secs
        try:
            async with asyncio.timeout(seconds):
                await self._complete(reply, TICKET.get(Ticket()))
        except TimeoutError:
            raise EnginesFailed(
                f"a request did not finish within --sglang-router-request-timeout-secs {seconds:g}"
            ) from None
        return reply.result()

    async def _complete(self, reply: Reply, ticket: Ticket) -> None:
        # An engine that is dying is found within the health timeout, so one that fails for longer is not.
        patience = 2 * self.config.faults.rollout_health_check_timeout + RETRY_MARGIN
        failing_since, back_off = None, FIRST_BACK_OFF
        while not reply.finished and (engine := await self._engine_for(ticket)):
            try:
                await self._advance(reply, engine, ticket)
            except EngineUnavailable as error:
                if engine.health.state is not State.DOWN:
                    failing_since = failing_since or now()
                    if now() - failing_since > patience:
                        raise EnginesFailed(f"{engine.name} keeps failing a request: {error}") from None
                    await _unless_aborted(ticket.scope, asyncio.sleep(back_off))
                    back_off = min(2 * back_off, LONGEST_BACK_OFF)
                    continue
            failing_since, back_off = None, FIRST_BACK_OFF

    async def _advance(self, reply: Reply, engine: Engine, ticket: Ticket) -> None:
        """Asks one engine, once."""
        request = reply.next_request()
        if len(request["input_ids"]) >= engine.max_input:
            return reply.end("length")
        await self._prefill_once(reply.request["input_ids"], engine, ticket)
        if (part := await self._ask(engine, request, ticket.scope)) is None:
            return None
        reported = part["meta_info"].get("weight_version")
        if engine.version is not None and reported != str(engine.version):
            return await self.fleet.fail(
                engine, f"answered with weight version {reported}, not {engine.version}"
            )
        reply.extend(part, engine.name, self.fleet.version)
        if not reply.finished and self._open.is_set() and not ticket.scope.aborted:
            await asyncio.sleep(FIRST_BACK_OFF)  # an abort that is not ours must not make us spin
        return None

    async def _prefill_once(self, prompt: list[int], engine: Engine, ticket: Ticket) -> None:
        """Copies of a prompt that arrive together would each be prefilled. So one goes ahead."""
        async with ticket.prefilling:
            cache = engine.client, self.fleet.version
            if ticket.size > 1 and ticket.prefilled != cache and len(prompt) >= WORTH_PREFILLING:
                ticket.prefilled = cache
                request = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 0}}
                await self._ask(engine, request, ticket.scope)

    async def _engine_for(self, ticket: Ticket) -> Engine | None:
        """None if the request is aborted."""
        seconds, deadline = self.config.faults.engine_start_timeout, None
        while not ticket.scope.aborted:
            if not self._open.is_set():
                await _unless_aborted(ticket.scope, self._open.wait())
            elif ticket.engine and ticket.engine.health.state is State.SERVING:
                return ticket.engine
            elif serving := self.fleet.serving():
                self._book(ticket, min(serving, key=lambda engine: (self._booked[engine], engine.load)))
            else:
                deadline = deadline or now() + seconds
                try:
                    async with asyncio.timeout_at(deadline):
                        await _unless_aborted(ticket.scope, self.fleet.changed.wait())
                except TimeoutError:
                    raise EnginesFailed(
                        f"no engine came back within --engine-start-timeout {seconds:g} s"
                    ) from None
        return None

    def _book(self, ticket: Ticket, engine: Engine) -> None:
        if ticket.engine:
            self._booked[ticket.engine] -= ticket.size
        self._booked[engine] += ticket.size
        ticket.engine = engine

    async def _ask(self, engine: Engine, request: Json, scope: Scope) -> Json | None:
        """None if, by its turn, the request may no longer go to this engine."""
        async with self._slots[engine]:
            if scope.aborted or not self._open.is_set() or engine.health.state is not State.SERVING:
                return None
            rid, client = uuid.uuid4().hex, engine.client
            seconds = self.config.engine.sglang_router_request_timeout_secs
            self._in_flight[rid] = client, scope
            engine.load += 1
            try:
                # The deadline that counts is the whole request's, which cancels this call.
                return await client.call("/generate", request | {"rid": rid}, 2 * seconds)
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

        def aborts() -> list[tuple[EngineClient, Json]]:
            busy = {client for client, _ in self._in_flight.values()}
            return [(client, {"abort_all": True}) for client in busy]

        self._open.clear()
        try:
            await self._drain(aborts)
            await self.close()
            yield
        finally:
            self._open.set()

    async def abort(self, scope: Scope) -> None:
        """Its requests return what they have so far."""

        def aborts() -> list[tuple[EngineClient, Json]]:
            return [(client, {"rid": rid}) for rid, (client, its) in self._in_flight.items() if its is scope]

        scope.ended.set()
        self._place_freed.set()
        await self._drain(aborts)

    async def _drain(self, aborts: Callable[[], list[tuple[EngineClient, Json]]]) -> None:
        """Again and again, since an abort can overtake its request. A stuck engine fails its health check."""
        minutes = self.config.faults.distributed_timeout_minutes
        deadline = now() + 60 * minutes
        while pending := aborts():
            if now() > deadline:
                raise EnginesFailed(
                    f"{pending[0][0].url} did not abort its requests within "
                    f"--distributed-timeout-minutes {minutes:g}"
                )
            await asyncio.gather(*(_abort(client, body) for client, body in pending))
            again = now() + ABORT_AGAIN_AFTER
            while aborts() and now() < again:
                await asyncio.sleep(0.005)

    async def close(self) -> None:
        """Waits until the engines have been told of the requests that were cancelled."""
        if self._aborts:
            await asyncio.wait(self._aborts)


async def _unless_aborted(scope: Scope, waiting: Any) -> None:
    await watched(waiting, scope.ended.wait())


async def _abort(client: EngineClient, body: Json) -> None:
    with contextlib.suppress(EngineUnavailable, EngineRefused):
        await client.call("/abort_request", body, seconds=5)
