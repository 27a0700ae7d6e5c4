"""Holds what the driver knows of one engine: its process, its settings, its load and its schedulers."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Protocol

from slimerl.engine.health import Health, State
from slimerl.plan.plan import EnginePlan
from slimerl.types.engine import EngineClient, Json
from slimerl.types.generation import Request
from slimerl.types.sample import Sample


class Process(Protocol):
    """Runs the server of an engine that this job starts itself."""

    host: str

    async def start(self, key: str, seed: int, held: bool) -> str:
        """Start the server and return its address. If it is `held`, it takes no device until `release`."""

    async def release(self) -> None:
        """Let a held server take its devices."""

    async def ending(self) -> str | None:
        """Say how the server ended, or return None while it runs."""

    async def stage(self) -> str:
        """Say how far the server has got with its start, as in "loading weights"."""

    async def suspended(self) -> bool:
        """Tell whether a signal has stopped the server without ending it."""

    async def stop(self) -> None:
        """End the server, if it runs."""


@dataclass(eq=False)
class Engine:
    """Holds the state of one planned engine, across its restarts."""

    plan: EnginePlan
    process: Process | None  # None if external: we never stop those
    health: Health
    client: EngineClient = field(init=False)  # a new one at each start
    ranks: int = 1
    dp_size: int = 1  # its DP ranks under DP attention
    settings: Json = field(default_factory=dict)  # as the engine reports them
    max_input: int = 0
    seeded: bool = False  # it draws by each request's sampling_seed, which defaults to 42
    probes: list[Sample] = field(default_factory=list)  # sampled from its current weights
    version: int | None = None  # of the weights that we gave it
    loads: Counter[int] = field(default_factory=Counter)  # requests in flight, by DP rank
    stage: str | None = None  # how far its start has got; None unless it is starting
    failed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def frozen(self) -> str | None:
        """Return the name of its frozen model, or None if it serves the policy."""
        return self.plan.frozen.name if self.plan.frozen else None

    @property
    def load(self) -> int:
        """The requests in flight."""
        return self.loads.total()

    @property
    def schedulers(self) -> list["Scheduler"]:
        return [Scheduler(self, dp_rank) for dp_rank in range(self.dp_size)]

    def has_survived(self, client: EngineClient) -> bool:
        """Tell whether the engine has stayed up since `client` was made for it.

        An engine that died and came back has not, and may have missed a part of an update.
        """
        return self.client is client and self.health.state is not State.DOWN


@dataclass(frozen=True)
class Scheduler:
    """Names one queue of requests with its prefix cache: a whole engine, or one of its DP ranks."""

    engine: Engine
    dp_rank: int

    @property
    def load(self) -> int:
        """The requests in flight."""
        return self.engine.loads[self.dp_rank]

    @property
    def is_serving(self) -> bool:
        # An external engine may have come back with fewer DP ranks.
        return self.engine.health.state is State.SERVING and self.dp_rank < self.engine.dp_size

    def addressed(self, request: Request) -> Request:
        """Return the request in the form in which the engine hands it to this scheduler."""
        return replace(request, dp_rank=self.dp_rank) if self.engine.dp_size > 1 else request
