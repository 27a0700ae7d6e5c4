"""Asks the policy's engines for their load while they generate, for the console and for the metrics."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from slimerl.engine.health import State
from slimerl.engine.pool import EnginePool
from slimerl.engine.state import Engine
from slimerl.types.batch import Metrics
from slimerl.types.engine import RankLoad
from slimerl.types.errors import EngineRefused, EngineUnavailable

POLL_SECONDS = 0.25
POLL_SECONDS_AN_ENGINE = 0.02  # so that many engines do not keep the driver busy
ANSWER_SECONDS = 2.0
MOST_POINTS = 240  # a trace with more points than this loses every other point
PREFILL_SHARE = 0.5  # if prefills take this share of an engine's time, they explain its queue

type DriverLimit = Literal["concurrency", "episodes"]
LIMITS = ("concurrency", "episodes", "running_requests", "cache")  # what may keep requests waiting


@dataclass(frozen=True, kw_only=True)
class Load:
    """Describes the policy's engines at one moment."""

    running: int
    waiting: int  # in the engines' own queues
    cache_usage: float  # of the fullest cache
    tokens_per_second: float | None
    limits: frozenset[str]  # those of LIMITS that keep requests waiting


@dataclass(eq=False)
class LoadRecord:
    """Holds the engines' load during one rollout."""

    began: float
    trace: list[tuple[float, Load]] = field(default_factory=list)  # seconds since `began`, evenly spaced
    _polls: int = 0
    _stride: int = 1

    def add(self, moment: float, load: Load) -> None:
        if self._polls % self._stride == 0:
            self.trace.append((moment - self.began, load))
        self._polls += 1
        if len(self.trace) > MOST_POINTS:
            self.trace = self.trace[::2]
            self._stride *= 2

    def metrics(self) -> Metrics:
        """Return the load's metrics, or none if the rollout ended before any engine reported its load."""
        loads = [load for _, load in self.trace]
        if not loads:
            return {}
        metrics: Metrics = {}
        for name in ("running", "waiting", "cache_usage"):
            values = [getattr(load, name) for load in loads]
            metrics[f"engine/{name}/mean"] = sum(values) / len(values)
            metrics[f"engine/{name}/max"] = max(values)
        for limit in LIMITS:
            metrics[f"engine/limited_by/{limit}"] = sum(limit in load.limits for load in loads) / len(loads)
        return metrics

    def curves(self) -> dict[str, list[float]]:
        return {
            "seconds": [round(seconds, 2) for seconds, _ in self.trace],
            "running": [load.running for _, load in self.trace],
            "waiting": [load.waiting for _, load in self.trace],
            "cache_usage": [load.cache_usage for _, load in self.trace],
        }


@dataclass
class _Rank:
    """Holds the last two reports of one scheduler, which renews its report only every few decode steps."""

    latest: RankLoad
    earlier: RankLoad | None = None

    def update(self, report: RankLoad) -> None:
        if report.time > self.latest.time:
            self.earlier = self.latest
            self.latest = report

    @property
    def tokens_per_second(self) -> float | None:
        if not self.earlier or self.latest.decoded_tokens <= self.earlier.decoded_tokens:
            return None
        return (self.latest.decoded_tokens - self.earlier.decoded_tokens) / self._seconds_between

    @property
    def limit(self) -> str | None:
        """Name the limit that keeps requests waiting. A wait for a prefill does not count as a limit.

        The cache may be the cause while it is far from full, since room is reserved for tokens to come.
        """
        if not (self.earlier and self.earlier.waiting and self.latest.waiting):
            return None
        if self.latest.running >= self.latest.most_running:
            return "running_requests"
        prefill_seconds = self.latest.prefill_seconds - self.earlier.prefill_seconds
        return "cache" if prefill_seconds < PREFILL_SHARE * self._seconds_between else None

    @property
    def _seconds_between(self) -> float:
        assert self.earlier
        return self.latest.time - self.earlier.time


class LoadMonitor:
    """Polls the engines for as long as something is recorded. `driver_limit` names a limit of our own."""

    def __init__(self, pool: EnginePool, driver_limit: Callable[[], DriverLimit | None]) -> None:
        self._engines = [engine for engine in pool.engines if not engine.frozen]
        self._driver_limit = driver_limit
        self._ranks: dict[Engine, list[_Rank]] = {}  # of the engines that are busy
        self._records: set[LoadRecord] = set()
        self._latest: Load | None = None
        self._polling: asyncio.Task[NoReturn] | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[LoadRecord]:
        record = LoadRecord(began=asyncio.get_running_loop().time())
        self._records.add(record)
        if not self._polling:
            self._polling = asyncio.create_task(self._poll())
        try:
            yield record
        finally:
            self._records.remove(record)
            if not self._records:
                self._polling.cancel()
                self._polling = None
                self._latest = None
                self._ranks = {}

    def describe(self) -> str:
        """Return the latest figures, for the console."""
        load = self._latest
        if not load or not (load.running or load.waiting):
            return ""
        words = [f"{load.tokens_per_second:,.0f} tokens/s"] if load.tokens_per_second else []
        words.append(f"{load.running} running")
        if load.waiting:
            words.append(f"{load.waiting} waiting")
        words.append(f"cache {load.cache_usage:.0%}")
        return ", ".join(words)

    async def _poll(self) -> NoReturn:
        interval = max(POLL_SECONDS, POLL_SECONDS_AN_ENGINE * len(self._engines))
        while True:
            await asyncio.sleep(interval)
            busy = [
                engine for engine in self._engines if engine.load and engine.health.state is State.SERVING
            ]
            answers = await asyncio.gather(*map(self._ask, busy))
            self._ranks = {engine: ranks for engine, ranks in zip(busy, answers, strict=True) if ranks}
            if busy and not self._ranks:  # engines are working, but none reported its load
                self._latest = None
                continue
            self._latest = self._combined_load()
            for record in self._records:
                record.add(asyncio.get_running_loop().time(), self._latest)

    async def _ask(self, engine: Engine) -> list[_Rank]:
        try:
            reports = await engine.client.loads(ANSWER_SECONDS)
        except (EngineUnavailable, EngineRefused):  # whether it is dead is for the health check to say
            return []
        ranks = self._ranks.get(engine, [])
        if len(ranks) != len(reports):
            return [_Rank(report) for report in reports]
        for rank, report in zip(ranks, reports, strict=True):
            rank.update(report)
        return ranks

    def _combined_load(self) -> Load:
        ranks = [rank for engine_ranks in self._ranks.values() for rank in engine_ranks]
        rates = [rate for rank in ranks if (rate := rank.tokens_per_second)]
        limits = [self._driver_limit(), *(rank.limit for rank in ranks)]
        sent = sum(engine.load for engine in self._ranks)  # our count is fresher than the engines'
        waiting = min(sum(rank.latest.waiting for rank in ranks), sent)
        return Load(
            running=sent - waiting,
            waiting=waiting,
            cache_usage=max((rank.latest.cache_usage for rank in ranks), default=0.0),
            tokens_per_second=sum(rates) if rates else None,
            limits=frozenset(limit for limit in limits if limit),
        )
