"""Carries every request to an engine, those of plug-ins too.

It starts a group on one engine, and runs a request again when its engine dies. It carries a request across a
weight update, or to a less busy engine: abort, and go on from the tokens so far.
"""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from slimerl.config.options import Config
from slimerl.engine.balancing import Flight, choose_moves
from slimerl.engine.health import State
from slimerl.engine.pool import Engine, EnginePool
from slimerl.engine.reply import Reply
from slimerl.engine.seeds import Seeds
from slimerl.engine.stops import end_tokens
from slimerl.system.concurrency import now, watched
from slimerl.types.engine import EngineClient, Json
from slimerl.types.errors import EngineRefused, EnginesFailed, EngineUnavailable
from slimerl.types.images import span

FIRST_BACK_OFF, LONGEST_BACK_OFF = 0.05, 5.0
RETRY_MARGIN = 10.0  # seconds of retries beyond the time in which a dying engine is found
ABORT_AGAIN_AFTER = 0.2
WORTH_PREFILLING = 16  # prompt tokens; a shorter one is not worth a round trip


@dataclass(eq=False)
class RequestGroup:
    """Shared by the requests of one group."""

    aborted: asyncio.Event = field(default_factory=asyncio.Event)  # one for all groups that end together
    size: int = 0  # trajectories still being generated
    engine: Engine | None = None
    prefilled: tuple[EngineClient, int] | None = None  # the engine's life and weights that cached the prompt
    prefilling: asyncio.Lock = field(default_factory=asyncio.Lock)
    frozen: str | None = None  # the model that they are for, if not the policy


class Dispatcher:
    def __init__(self, pool: EnginePool, config: Config, tokenizer: Any) -> None:
        self.pool, self.config, self.tokenizer = pool, config, tokenizer
        self.end_tokens = end_tokens(config.model.hf_checkpoint, tokenizer)
        concurrency = config.engine.sglang_server_concurrency
        self._slots = {engine: asyncio.Semaphore(concurrency) for engine in pool.engines}
        of_policy = [engine for engine in pool.engines if not engine.frozen]
        self._places = concurrency * len(of_policy)  # for more trajectories
        if config.agent.name:  # an agent in its environment takes up no engine
            self._places = config.agent.max_concurrent_episodes
        self._door, self._place_freed = asyncio.Lock(), asyncio.Event()
        self._booked = dict.fromkeys(pool.engines, 0)
        self._in_flight: dict[str, Flight] = {}
        self.balances = len(of_policy) > 1 and not pool.plan.deterministic  # a move changes the last bits
        self._aborts: set[asyncio.Task[None]] = set()
        self._open = asyncio.Event()
        self._open.set()
        self._spare_seeds = Seeds()

    @property
    def seeded(self) -> bool:
        """Requests without seeds of their own would then all draw the same tokens."""
        return any(engine.seeded for engine in self.pool.engines)

    @contextlib.asynccontextmanager
    async def group(self, aborted: asyncio.Event, size: int) -> AsyncIterator[RequestGroup]:
        """For requests that share a prompt, and so an engine.

        Groups enter in order, as places come free. So a prompt is prefilled just before it is needed, and
        a slow engine gets fewer groups.
        """
        async with self._door:
            while size and self._places <= 0 and not aborted.is_set():
                self._place_freed.clear()
                await self._place_freed.wait()
            self._places -= size
        group = RequestGroup(aborted, size)
        try:
            yield group
        finally:
            self.leave(group, group.size)

    def leave(self, group: RequestGroup, count: int = 1) -> None:
        """That many of the group's trajectories need no engine any more."""
        count = min(count, group.size)
        group.size -= count
        if group.engine:
            self._booked[group.engine] -= count
        self._places += count
        self._place_freed.set()

    async def generate(
        self, request: Json, group: RequestGroup | None = None, earlier: int | None = None
    ) -> Json:
        """SGLang's /generate for one prompt in `input_ids`. meta_info also has engine and token_versions.

        An Episode gives `earlier`: that many of the last ids began this same reply, so stop strings and the
        text include them. Its meta_info has only what a Sample records, with `log_probs` as bare numbers.
        """
        sampling = request.get("sampling_params") or {}
        if self.seeded and sampling.get("sampling_seed") is None:  # a plug-in's own request
            if self._spare_seeds.base != (base := (self.config.model.seed, self.pool.version)):
                self._spare_seeds = Seeds(*base)
            seed = self._spare_seeds(request["input_ids"])
            request = request | {"sampling_params": sampling | {"sampling_seed": seed}}
        reply = Reply(request, self.tokenizer, self.end_tokens, earlier)
        seconds = self.config.engine.sglang_router_request_timeout_secs
        try:
            async with asyncio.timeout(seconds):
                await self._complete(reply, group or RequestGroup())
        except TimeoutError:
            raise EnginesFailed(
                f"a request did not finish within --sglang-router-request-timeout-secs {seconds:g}"
            ) from None
        if self.balances and reply.finished and self._places > 0:  # or else new groups fill the gaps
            for flight in choose_moves(self.pool.serving(), self._in_flight.values(), reply.length):
                self._abort_soon(flight)
        return reply.result()

    async def _complete(self, reply: Reply, group: RequestGroup) -> None:
        while not reply.finished and not group.aborted.is_set():
            try:
                await self._try_an_engine(reply, group)
            except EngineUnavailable:  # tenacity only from here: it costs as much as a short request
                await self._retry(reply, group)
            if reply.destination:
                group, reply.destination = RequestGroup(group.aborted, engine=reply.destination), None

    async def _retry(self, reply: Reply, group: RequestGroup) -> None:
        # An engine that is dying is found within the health timeout, so one that fails for longer is not.
        deadline = now() + 2 * self.config.faults.rollout_health_check_timeout + RETRY_MARGIN
        await AsyncRetrying(
            retry=retry_if_exception_type(EngineUnavailable),
            stop=lambda _: now() > deadline,
            wait=wait_exponential(FIRST_BACK_OFF, LONGEST_BACK_OFF),
            sleep=lambda seconds: _unless_aborted(group.aborted, asyncio.sleep(seconds)),
            retry_error_callback=_give_up,
        )(self._try_an_engine, reply, group)

    async def _try_an_engine(self, reply: Reply, group: RequestGroup) -> None:
        if engine := await self._engine_for(group):
            try:
                await self._advance(reply, engine, group)
            except EngineUnavailable as error:
                if engine.health.state is not State.DOWN:  # a dead one's requests move on at once
                    raise EngineUnavailable(f"{engine.name} keeps failing a request: {error}") from None

    async def _advance(self, reply: Reply, engine: Engine, group: RequestGroup) -> None:
        """Asks one engine, once."""
        request = reply.next_request()
        if len(request["input_ids"]) >= engine.max_input or self._names_absent_media(request):
            return reply.end("length")
        await self._prefill_once(reply.request, engine, group)
        if (part := await self._ask(engine, request, group.aborted, reply)) is None:
            return None
        reported = part["meta_info"].get("weight_version")
        if (expected := engine.version) is not None and reported != str(expected):
            return await self.pool.fail(engine, f"answered with weight version {reported}, not {expected}")
        reply.extend(part, engine.name, self.pool.version)
        if not (reply.finished or reply.destination or group.aborted.is_set()) and self._open.is_set():
            await asyncio.sleep(FIRST_BACK_OFF)  # an abort that is not ours must not make us spin
        return None

    def _names_absent_media(self, request: Json) -> bool:
        """A model may sample an image's token. Beside real images, an engine cannot read that back."""
        if not (request.get("images") and (vision := self.pool.plan.model.vision)):
            return False
        later = request["input_ids"][span(request["images"][-1]).stop :]
        return vision.image_token in later or vision.video_token in later

    async def _prefill_once(self, first: Json, engine: Engine, group: RequestGroup) -> None:
        """Copies of a prompt that arrive together would each be prefilled. So one goes ahead."""
        async with group.prefilling:
            cache = engine.client, self.pool.version
            if group.size > 1 and group.prefilled != cache and len(first["input_ids"]) >= WORTH_PREFILLING:
                group.prefilled = cache
                prompt = {name: first[name] for name in ("input_ids", "images") if name in first}
                model = engine.plan.frozen.architecture if engine.plan.frozen else self.pool.plan.model
                # A request runs its last token itself, and so cannot use a delta net's state from after it.
                if model.delta_net and not _ends_in_an_image(first):
                    prompt["input_ids"] = prompt["input_ids"][:-1]
                await self._ask(engine, prompt | {"sampling_params": {"max_new_tokens": 0}}, group.aborted)

    async def _engine_for(self, group: RequestGroup) -> Engine | None:
        """None if the request is aborted."""
        seconds, deadline = self.config.faults.engine_start_timeout, None
        while not group.aborted.is_set():
            if not self._open.is_set():
                await _unless_aborted(group.aborted, self._open.wait())
            elif group.engine and group.engine.health.state is State.SERVING:
                return group.engine
            elif serving := self.pool.serving(group.frozen):
                self._book(group, min(serving, key=lambda engine: (self._booked[engine], engine.load)))
            else:
                deadline = deadline or now() + seconds
                try:
                    async with asyncio.timeout_at(deadline):
                        await _unless_aborted(group.aborted, self.pool.changed.wait())
                except TimeoutError:
                    raise EnginesFailed(
                        f"no engine came back within --engine-start-timeout {seconds:g} s"
                    ) from None
        return None

    def _book(self, group: RequestGroup, engine: Engine) -> None:
        if group.engine:
            self._booked[group.engine] -= group.size
        self._booked[engine] += group.size
        group.engine = engine

    async def _ask(
        self, engine: Engine, request: Json, aborted: asyncio.Event, reply: Reply | None = None
    ) -> Json | None:
        """None if, by its turn, the request may no longer go to this engine."""
        async with self._slots[engine]:
            if aborted.is_set() or not self._open.is_set() or engine.health.state is not State.SERVING:
                return None
            rid, client = uuid.uuid4().hex, engine.client
            seconds = self.config.engine.sglang_router_request_timeout_secs
            self._in_flight[rid] = flight = Flight(rid, engine, client, aborted, reply)
            ask = client.sample if reply and reply.bare else client.generate
            engine.load += 1
            try:
                # The deadline that counts is the whole request's, which cancels this call.
                return await ask(request | {"rid": rid}, 2 * seconds)
            except asyncio.CancelledError:  # or the engine would decode it to the end
                self._abort_soon(flight)
                raise
            finally:
                engine.load -= 1
                del self._in_flight[rid]

    def _abort_soon(self, flight: Flight) -> None:
        task = asyncio.create_task(_abort(flight.client, flight.rid))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """No request is on any engine."""

        def aborts() -> list[tuple[EngineClient, str | None]]:
            busy = {flight.client for flight in self._in_flight.values()}
            return [(client, None) for client in busy]

        self._open.clear()
        try:
            await self._drain(aborts)
            await self.close()
            yield
        finally:
            self._open.set()

    async def abort(self, aborted: asyncio.Event) -> None:
        """Its requests return what they have so far."""

        def aborts() -> list[tuple[EngineClient, str | None]]:
            return [(each.client, each.rid) for each in self._in_flight.values() if each.aborted is aborted]

        aborted.set()
        self._place_freed.set()
        await self._drain(aborts)

    async def _drain(self, aborts: Callable[[], list[tuple[EngineClient, str | None]]]) -> None:
        """Again and again, since an abort can overtake its request. A stuck engine fails its health check."""
        minutes = self.config.faults.distributed_timeout_minutes
        deadline = now() + 60 * minutes
        while pending := aborts():
            if now() > deadline:
                raise EnginesFailed(
                    f"{pending[0][0].url} did not abort its requests within "
                    f"--distributed-timeout-minutes {minutes:g}"
                )
            await asyncio.gather(*(_abort(client, rid) for client, rid in pending))
            again = now() + ABORT_AGAIN_AFTER
            while aborts() and now() < again:
                await asyncio.sleep(0.005)

    async def close(self) -> None:
        """Waits until the engines have been told of the requests that were cancelled."""
        if self._aborts:
            await asyncio.wait(self._aborts)


def _give_up(tries: Any) -> NoReturn:
    raise EnginesFailed(str(tries.outcome.exception())) from None


async def _unless_aborted(aborted: asyncio.Event, waiting: Any) -> None:
    await watched(waiting, aborted.wait())


async def _abort(client: EngineClient, rid: str | None) -> None:
    with contextlib.suppress(EngineUnavailable, EngineRefused):
        await client.abort(rid)


def _ends_in_an_image(request: Json) -> bool:
    """Or in the mark that closes one, without which an engine would not find it."""
    return any(span(image).stop + 1 >= len(request["input_ids"]) for image in request.get("images") or ())
