"""Carries every request, including a plug-in's, to an engine and sees it through to completion.

A request runs again when its engine dies. To cross a weight update, or to move to a less busy engine, it is
aborted and then resumed from its tokens so far.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import replace
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from slimerl.config.options import Config
from slimerl.engine.admission import Admission, RequestGroup
from slimerl.engine.balancing import choose_moves
from slimerl.engine.health import State
from slimerl.engine.monitor import DriverLimit, LoadMonitor, LoadRecord
from slimerl.engine.pool import EnginePool
from slimerl.engine.prefill import WORTH_PREFILLING, Prefill, prefill_request
from slimerl.engine.resumption import ResumableRequest
from slimerl.engine.running import RunningRequests
from slimerl.engine.seeds import Seeds
from slimerl.engine.state import Scheduler
from slimerl.engine.stops import end_tokens
from slimerl.engine.timeline import Activity, Timeline
from slimerl.system.concurrency import now, watched
from slimerl.types.errors import EnginesFailed, EngineUnavailable
from slimerl.types.generation import Completion, Request
from slimerl.types.images import span

FIRST_BACK_OFF = 0.05  # seconds
LONGEST_BACK_OFF = 5.0
RETRY_MARGIN = 10.0  # seconds of retries beyond the time in which a dying engine is found


class Dispatcher:
    """The only way by which a request reaches the run's engines."""

    def __init__(self, pool: EnginePool, config: Config, tokenizer: Any, has_agents: bool = False) -> None:
        self.pool = pool
        self.config = config
        self.tokenizer = tokenizer
        self.end_tokens = end_tokens(config.model.hf_checkpoint, tokenizer)

        concurrency = config.engine.sglang_server_concurrency
        policy_engines = [engine for engine in pool.engines if not engine.frozen]
        places = concurrency * len(policy_engines)
        if has_agents:  # an agent in its environment takes up no engine
            places = config.agent.max_concurrent_episodes
        # A move changes the last bits of a result.
        self.balances = not pool.plan.deterministic
        self._admission = Admission(places)
        self._slots: dict[Scheduler, asyncio.Semaphore] = {}
        self._running = RunningRequests(config)
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._spare_seeds = Seeds()
        self._has_agents = has_agents
        self._waiting_for_slots = 0  # a count of requests
        self._timelines: list[Timeline] = []  # of the rollouts and evaluations that are under way
        self.monitor = LoadMonitor(pool, self._limit_reached)

    @property
    def seeded(self) -> bool:
        """Tell whether each request needs a seed, without which all requests would draw the same tokens."""
        return any(engine.seeded for engine in self.pool.engines)

    @contextlib.asynccontextmanager
    async def group(
        self, aborted: asyncio.Event, size: int, timeline: Timeline
    ) -> AsyncIterator[RequestGroup]:
        """Admit `size` trajectories that share a prompt, and so a scheduler, once there is room for them."""
        group = RequestGroup(aborted, size, timeline=timeline)
        with timeline.counting(Activity.QUEUED, size):
            await self._admission.enter(group)
        try:
            yield group
        finally:
            self._admission.leave(group, group.size)

    @contextlib.contextmanager
    def observed_by(self, timeline: Timeline) -> Iterator[LoadRecord]:
        """Record the engines' load, and count in this timeline the requests that name no rollout."""
        self._timelines.append(timeline)
        try:
            with self.monitor.recording() as record:
                yield record
        finally:
            self._timelines.remove(timeline)

    def leave(self, group: RequestGroup) -> None:
        """Note that one of the group's trajectories needs no engine any more."""
        self._admission.leave(group, 1)

    async def complete(self, request: Request, group: RequestGroup | None = None) -> Completion:
        """Return the request's completion, or what there is of it if its group is aborted."""
        resumable = ResumableRequest(self._with_seed(request), self.tokenizer, self.end_tokens)
        seconds = self.config.engine.sglang_router_request_timeout_secs
        group = group or RequestGroup()
        timelines = self._timelines_of(group)
        for timeline in timelines:
            timeline.change(Activity.REQUEST, 1)
        try:
            async with asyncio.timeout(seconds):
                await self._run_to_the_end(resumable, group)
        except TimeoutError:
            raise EnginesFailed(
                f"a request did not finish within --sglang-router-request-timeout-secs {seconds:g}"
            ) from None
        finally:
            for timeline in timelines:
                timeline.change(Activity.REQUEST, -1)
        # While groups are waiting, they fill the gaps and nothing needs to move.
        if self.balances and resumable.finished and self._admission.has_room:
            oldest_first = self._running.oldest_first()
            for running in choose_moves(self.pool.schedulers(), oldest_first, resumable.length):
                self._running.abort_in_background(running)
        completion = resumable.result()
        for timeline in timelines:
            timeline.retractions += completion.retractions
        return completion

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Keep every request off the engines within this block, and resume them afterwards."""
        self._unpaused.clear()
        try:
            await self._running.abort_all()
            yield
        finally:
            self._unpaused.set()

    async def abort(self, aborted: asyncio.Event) -> None:
        """Make the requests of the groups that share this event return what they have so far."""
        aborted.set()
        self._admission.wake()
        await self._running.abort_groups(aborted)

    async def close(self) -> None:
        """Wait until the engines have been told of the requests that were cancelled."""
        await self._running.close()

    def _timelines_of(self, group: RequestGroup) -> list[Timeline]:
        """Return the timelines in which the group's requests count as generation."""
        if group.frozen:  # such a model is part of an environment or a reward
            return []
        if group.timeline:
            return [group.timeline]
        return list(self._timelines)  # a plug-in's HTTP call may belong to any rollout

    def _limit_reached(self) -> DriverLimit | None:
        """Name the limit of ours that keeps work from the engines now."""
        if self._waiting_for_slots:
            return "concurrency"
        if self._admission.has_queue:
            return "episodes" if self._has_agents else "concurrency"
        return None

    def _with_seed(self, request: Request) -> Request:
        """Give a seed to a request that needs a seed and has none, such as a plug-in's own request."""
        if not self.seeded or request.sampling.get("sampling_seed") is not None:
            return request
        base = (self.config.model.seed, self.pool.version)
        if self._spare_seeds.base != base:
            self._spare_seeds = Seeds(*base)
        seed = self._spare_seeds(request.tokens)
        return replace(request, sampling=request.sampling | {"sampling_seed": seed})

    async def _run_to_the_end(self, resumable: ResumableRequest, group: RequestGroup) -> None:
        while not resumable.finished and not group.aborted.is_set():
            try:
                await self._try_an_engine(resumable, group)
            except EngineUnavailable:  # the first try skips tenacity, which costs as much as a short request
                await self._retry(resumable, group)
            if resumable.destination:
                group = RequestGroup(group.aborted, scheduler=resumable.destination)
                resumable.destination = None

    async def _retry(self, resumable: ResumableRequest, group: RequestGroup) -> None:
        # A dying engine is found within the health timeout, so a longer run of failures has another cause.
        deadline = now() + 2 * self.config.faults.rollout_health_check_timeout + RETRY_MARGIN
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(EngineUnavailable),
            stop=lambda _: now() > deadline,
            wait=wait_exponential(multiplier=FIRST_BACK_OFF, max=LONGEST_BACK_OFF),
            sleep=lambda seconds: _wait_unless_aborted(asyncio.sleep(seconds), group),
            reraise=True,
        )
        try:
            await retrying(self._try_an_engine, resumable, group)
        except EngineUnavailable as error:
            raise EnginesFailed(str(error)) from None

    async def _try_an_engine(self, resumable: ResumableRequest, group: RequestGroup) -> None:
        scheduler = await self._scheduler_for(group)
        if scheduler is None:
            return
        engine = scheduler.engine
        try:
            await self._sample_next_part(resumable, scheduler, group)
        except EngineUnavailable as error:
            if engine.health.state is not State.DOWN:  # a dead engine's requests move on at once
                raise EngineUnavailable(f"{engine.name} keeps failing a request: {error}") from None

    async def _scheduler_for(self, group: RequestGroup) -> Scheduler | None:
        """Wait until an engine can take the group's request. Return None if the group is aborted first."""
        deadline = None
        while not group.aborted.is_set():
            if not self._unpaused.is_set():
                await _wait_unless_aborted(self._unpaused.wait(), group)
            elif group.scheduler and group.scheduler.is_serving:
                return group.scheduler
            elif serving := self.pool.schedulers(group.frozen):
                self._admission.book(group, serving)
            else:
                if deadline is None:
                    deadline = now() + self.config.faults.engine_start_timeout
                await self._wait_for_an_engine(group, deadline)
        return None

    async def _wait_for_an_engine(self, group: RequestGroup, deadline: float) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                await _wait_unless_aborted(self.pool.changed.wait(), group)
        except TimeoutError:
            seconds = self.config.faults.engine_start_timeout
            raise EnginesFailed(f"no engine came back within --engine-start-timeout {seconds:g} s") from None

    async def _sample_next_part(
        self, resumable: ResumableRequest, scheduler: Scheduler, group: RequestGroup
    ) -> None:
        """Ask one engine, once, for what is still to be sampled."""
        engine = scheduler.engine
        request = resumable.next_request()
        if len(request.tokens) >= engine.max_input or self._has_stray_media_token(request):
            resumable.end_at_length_limit()
            return
        after = None
        if prefill := self._prefill_once(resumable.request, scheduler, group):
            if prefill.can_lead and engine.client.can_queue(request):
                after = prefill.id
            else:
                await asyncio.wait([prefill.answered])
        part = await self._send(request, scheduler, group, resumable, after)
        if part is None:
            return
        if engine.version is not None and part.reported_version != str(engine.version):
            cause = f"answered with weight version {part.reported_version}, not {engine.version}"
            await self.pool.fail(engine, cause)
            return
        resumable.add(part, engine.name, self.pool.version)
        aborted_by_us = resumable.destination or group.aborted.is_set() or not self._unpaused.is_set()
        if not resumable.finished and not aborted_by_us:
            await asyncio.sleep(FIRST_BACK_OFF)  # or an engine that keeps aborting would make us spin

    def _has_stray_media_token(self, request: Request) -> bool:
        """Tell whether the model sampled an image's token, which an engine cannot read beside real images."""
        vision = self.pool.plan.model.vision
        if not request.images or not vision:
            return False
        after_images = request.tokens[span(request.images[-1]).stop :]
        return vision.image_token in after_images or vision.video_token in after_images

    def _prefill_once(self, first: Request, scheduler: Scheduler, group: RequestGroup) -> Prefill | None:
        """Send the prompt ahead of its group, since copies that arrive together would each be prefilled.

        Returns the group's prefill on this scheduler, for as long as its requests must wait for it.
        """
        engine = scheduler.engine
        version = self.pool.version
        sent = group.prefill
        if sent and sent.scheduler == scheduler and sent.client is engine.client and sent.version == version:
            return None if sent.answered.done() else sent
        if group.size <= 1 or len(first.tokens) < WORTH_PREFILLING:
            return None
        model = engine.plan.frozen.architecture if engine.plan.frozen else self.pool.plan.model
        request = prefill_request(first, model)
        group.prefill = self._running.start_prefill(request, scheduler, group.aborted, version)
        return group.prefill

    async def _send(
        self,
        request: Request,
        scheduler: Scheduler,
        group: RequestGroup,
        resumable: ResumableRequest,
        after: str | None,
    ) -> Completion | None:
        """Send the request once there is a slot. Return None if by then it may no longer go there."""
        slots = self._slots_of(scheduler)
        self._waiting_for_slots += 1
        try:
            await slots.acquire()
        finally:
            self._waiting_for_slots -= 1
        try:
            if group.aborted.is_set() or not self._unpaused.is_set() or not scheduler.is_serving:
                return None
            return await self._running.send(request, scheduler, group.aborted, resumable, after)
        finally:
            slots.release()

    def _slots_of(self, scheduler: Scheduler) -> asyncio.Semaphore:
        """Return the scheduler's share of its engine's slots.

        One DP rank with more requests than its largest CUDA graph holds would take all ranks out of theirs.
        """
        if scheduler not in self._slots:
            share = self.config.engine.sglang_server_concurrency / scheduler.engine.dp_size
            self._slots[scheduler] = asyncio.Semaphore(math.ceil(share))
        return self._slots[scheduler]


async def _wait_unless_aborted(waiting: Awaitable[Any], group: RequestGroup) -> None:
    await watched(waiting, group.aborted.wait())
