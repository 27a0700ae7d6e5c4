"""Starts a job's engines, watches their health, and replaces those that die."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NoReturn

from slimerl.config.options import Config
from slimerl.config.sets import SetSpec
from slimerl.engine.health import Health, State
from slimerl.engine.seeds import seed_of
from slimerl.engine.state import Engine, Process, Scheduler
from slimerl.engine.warmup import check_model, check_settings, expected_requests, warm_up, warm_up_samplers
from slimerl.plan.plan import Plan
from slimerl.system.concurrency import now, together
from slimerl.system.keys import job_key
from slimerl.types.engine import KEY_VARIABLE, connect
from slimerl.types.errors import EngineGone, EngineRefused, EngineUnavailable, SlimerlError, UsageError, log

PORT_ATTEMPTS = 3
PORT_IN_USE = ("already in use", "eaddrinuse", "is not available in")  # the last is SGLang's own check
ENDING_SECONDS = 5
START_POLL_SECONDS = 0.3
STAGE_SECONDS = 1.0


class EnginePool:
    """Holds all engines of a job, and the version of the weights that they should have."""

    def __init__(
        self,
        config: Config,
        plan: Plan,
        processes: dict[str, Process],
        version: int,
        sets: Sequence[SetSpec],
    ) -> None:
        assert plan.generation
        self.config = config
        self.plan = plan
        self.faults = config.faults
        self.version = version
        self.engines = [
            Engine(plan=planned, process=processes.get(planned.name), health=Health(config.faults))
            for planned in plan.generation.engines
        ]
        self.changed = asyncio.Event()  # set, and replaced, when an engine begins or ceases to serve
        self._requests = expected_requests(config, plan, sets)
        self._key = secrets.token_urlsafe(32)
        self._starts = 0

    def alive(self) -> list[Engine]:
        return [engine for engine in self.engines if engine.health.state is not State.DOWN]

    def serving(self, frozen: str | None = None) -> list[Engine]:
        """Return the engines that take requests for the policy, or for the frozen model of that name."""
        return [
            engine
            for engine in self.engines
            if engine.health.state is State.SERVING and engine.frozen == frozen
        ]

    def schedulers(self, frozen: str | None = None) -> list[Scheduler]:
        """Return the schedulers of the engines that `serving` returns."""
        return [scheduler for engine in self.serving(frozen) for scheduler in engine.schedulers]

    def describe_starts(self) -> str:
        """Say what the engines that are starting are busy with, for the console."""
        names: dict[str, list[str]] = {}
        for engine in self.engines:
            if engine.stage:
                names.setdefault(engine.stage, []).append(engine.name)
        return " | ".join(
            f"{in_stage[0]}: {stage}" if len(in_stage) == 1 else f"{len(in_stage)} engines: {stage}"
            for stage, in_stage in names.items()
        )

    def admit(self, engines: Iterable[Engine]) -> None:
        """Let these engines take requests, now that they have their weights."""
        for engine in engines:
            if engine.health.state is State.STALE:
                engine.health.state = State.SERVING
        self._announce()

    async def fail(self, engine: Engine, cause: str) -> None:
        """Mark the engine as dead, and make its open calls fail."""
        engine.health.failed(cause)
        engine.failed.set()
        self._announce()
        await engine.client.close()

    async def call_each(self, engines: Iterable[Engine], action: Callable[[Engine], Awaitable[Any]]) -> None:
        """Run the action on all live engines at once.

        An engine whose action fails is in an unknown state, so it counts as dead.
        """

        async def attempt(engine: Engine) -> None:
            client = engine.client
            try:
                await action(engine)
            except (EngineUnavailable, EngineRefused) as error:
                if engine.client is client:
                    await self.fail(engine, f"failed: {error}")

        await together(attempt(engine) for engine in engines if engine.health.state is not State.DOWN)

    async def start(self, devices_free: asyncio.Event | None = None) -> None:
        """Start or reach every engine. Until `devices_free` is set, the engines only do their imports."""
        await together(self._first_start(engine, devices_free) for engine in self.engines)

    async def _first_start(self, engine: Engine, devices_free: asyncio.Event | None) -> None:
        for _ in range(PORT_ATTEMPTS):
            failure = await self.revive(engine, devices_free)
            if failure is None:
                return
            if not any(words in failure.lower() for words in PORT_IN_USE):
                break
        kind = SlimerlError if engine.process else UsageError
        raise kind(f"{engine.name} did not start: it {failure}")

    async def revive(self, engine: Engine, devices_free: asyncio.Event | None = None) -> str | None:
        """Start or reach an engine. Return what went wrong, if anything did."""
        try:
            return await self._revive(engine, devices_free)
        finally:
            engine.stage = None

    async def _revive(self, engine: Engine, devices_free: asyncio.Event | None) -> str | None:
        control_seconds = self.faults.distributed_timeout_minutes * 60
        engine.stage = "waiting for its devices" if engine.process else "waiting for an answer"
        if engine.process:
            address = await self._start_process(engine.process, devices_free)
            engine.client = connect(address, self._key, control_seconds)
            seconds = self.faults.engine_start_timeout
        else:
            engine.client = connect(engine.plan.address or "", job_key(KEY_VARIABLE), control_seconds)
            seconds = self.faults.rollout_health_check_timeout
        if failure := await self._prepare_unless_it_ends(engine, seconds):
            await engine.client.close()
            return failure
        engine.version = None
        engine.probes = []
        engine.failed.clear()
        engine.health.started(now())
        return None

    async def _start_process(self, process: Process, devices_free: asyncio.Event | None) -> str:
        """Start the server anew, and return its address."""
        await process.stop()
        self._starts += 1  # so that no two starts, of this engine or another, sample with one seed
        seed = seed_of(self.config.model.seed, self.version, self._starts)
        address = await process.start(self._key, seed, devices_free is not None)
        if devices_free:
            await devices_free.wait()
            await process.release()
        return address

    async def _prepare_unless_it_ends(self, engine: Engine, seconds: float) -> str | None:
        """Return what went wrong in preparing the engine, or how its process ended meanwhile."""
        preparing = asyncio.create_task(self._prepare_once_it_answers(engine, seconds))
        next_look = now()
        try:
            while True:
                if engine.process and now() >= next_look:
                    next_look = now() + STAGE_SECONDS
                    engine.stage = await engine.process.stage()
                await asyncio.wait([preparing], timeout=START_POLL_SECONDS)
                if preparing.done():
                    return preparing.result()
                if ending := await _ending(engine):
                    return ending
        finally:
            preparing.cancel()

    async def _prepare_once_it_answers(self, engine: Engine, seconds: float) -> str | None:
        deadline = now() + seconds
        last_problem = ""
        while now() < deadline:
            try:
                return await self._prepare(engine, deadline - now())
            except EngineUnavailable as error:
                last_problem = str(error)
                await asyncio.sleep(START_POLL_SECONDS)
            except EngineRefused as error:
                hint = f" (is {KEY_VARIABLE} its key?)" if error.status in (401, 403) else ""
                return f"refused us: {error}{hint}"
        return f"gave no answer within {seconds:g} s: {last_problem}"

    async def _prepare(self, engine: Engine, seconds: float) -> str | None:
        """Read and check the engine's settings, and warm it up. Return what went wrong, if anything did."""
        client = engine.client
        settings = await client.server_info(seconds)
        engine.settings = settings
        engine.ranks = settings["tp_size"] * settings.get("pp_size", 1)
        engine.dp_size = settings.get("dp_size") or 1
        engine.max_input = settings.get("max_req_input_len") or self.plan.max_context
        engine.seeded = bool(settings.get("enable_deterministic_inference"))
        if self.plan.deterministic and not engine.seeded:
            return "runs without --enable-deterministic-inference, which --deterministic needs"
        check_settings(client.url, settings, plan=self.plan, engine=engine.plan, requests=self._requests)
        if engine.process:
            await warm_up(
                client, self.plan, dp_size=engine.dp_size, max_input=engine.max_input, seconds=seconds
            )
        else:
            await check_model(client, self.plan.model, updated=bool(engine.plan.transport))
        compile_seconds = self.faults.engine_start_timeout
        await warm_up_samplers(client, self._requests, seeded=engine.seeded, seconds=compile_seconds)
        return None

    async def supervise(
        self,
        engine: Engine,
        recover: Callable[[Engine], Awaitable[str | None]],
        report: Callable[[str], None],
    ) -> NoReturn:
        """Bring the engine back each time that it dies, until it has used up its restarts.

        `recover` revives it and gives it the current weights, and returns what went wrong if anything did.
        """
        while True:
            await self._watch_until_down(engine)
            failure: str | None = engine.health.cause
            if engine.process:
                failure = await _ending_soon(engine.process) or failure
                await engine.process.stop()
            while failure:
                self._note_death(engine, failure, report)
                failure = await recover(engine)
                while failure and not engine.process:  # an external engine may return at any time
                    await asyncio.sleep(self.faults.rollout_health_check_interval)
                    failure = await recover(engine)
            if engine.health.state is State.SERVING:
                log.info(f"{engine.name} is back")

    def _note_death(self, engine: Engine, failure: str, report: Callable[[str], None]) -> None:
        """Report the death, or raise if it is one too many."""
        host = engine.process.host if engine.process else engine.plan.address
        problem = f"{engine.name} on {host} {failure}"
        engine.health.count_death(self.version)
        can_be_dropped = not engine.process and len(self.engines) > 1
        if not engine.health.may_restart and not can_be_dropped:
            limit = self.faults.max_engine_restarts
            raise SlimerlError(f"{problem}\nIt has used up --max-engine-restarts {limit}.")
        log.debug(problem)
        without_its_log = problem.partition(". The end of")[0]
        remedy = "restarting it" if engine.process else "dropped until it returns"
        report(f"{without_its_log}; {remedy}")

    async def _watch_until_down(self, engine: Engine) -> None:
        engine.health.answered(now())
        while engine.health.state is not State.DOWN:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(engine.failed.wait(), self.faults.rollout_health_check_interval)
            await self._check_health(engine)

    async def _check_health(self, engine: Engine) -> None:
        """Probe the engine once, and mark it as dead if it has ended, has gone or was silent for too long."""
        health = engine.health
        had_control_call = engine.client.control_calls > 0
        seconds = max(health.seconds_left(now()), self.faults.rollout_health_check_interval)
        try:
            await engine.client.check_health(busy=engine.load > 0, seconds=seconds)
            health.answered(now())
        except (EngineUnavailable, EngineRefused) as error:
            if await _ending(engine):
                await self.fail(engine, "ended")
            elif isinstance(error, EngineGone):
                await self.fail(engine, f"is stuck or gone: {error}")
            elif (had_control_call or engine.client.control_calls) and not await _suspended(engine):
                health.answered(now())  # the probe waited behind a call that has a deadline of its own
            elif health.seconds_left(now()) <= 0:
                await self.fail(engine, f"is stuck or gone: {error}")

    async def close(self) -> None:
        started = [engine for engine in self.engines if hasattr(engine, "client")]
        await asyncio.gather(*(engine.client.close() for engine in started))
        await asyncio.gather(*(engine.process.stop() for engine in self.engines if engine.process))

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


async def _suspended(engine: Engine) -> bool:
    return await engine.process.suspended() if engine.process else False


async def _ending(engine: Engine) -> str | None:
    return await engine.process.ending() if engine.process else None


async def _ending_soon(process: Process) -> str | None:
    """Wait a little to learn how the process ended, since its connections fail before its exit is known."""
    deadline = now() + ENDING_SECONDS
    while True:
        ending = await process.ending()
        if ending or now() >= deadline:
            return ending
        await asyncio.sleep(0.1)
