"""Tracks whether an engine is down, waiting for weights or serving, and how often it has died."""

import enum
from dataclasses import dataclass, field

from slimerl.config.options import FaultOptions

RESTART_WINDOW = 100  # weight versions; a crash once in a long while is no reason to stop a run


class State(enum.Enum):
    DOWN = enum.auto()
    STALE = enum.auto()  # it answers, but must get all weights before any request
    SERVING = enum.auto()


@dataclass
class Health:
    faults: FaultOptions
    state: State = State.DOWN
    cause: str = ""
    heard: float = 0.0
    deaths: list[int] = field(default_factory=list)  # the weight version at each

    def started(self, now: float) -> None:
        self.state, self.heard = State.STALE, now + self.faults.rollout_health_check_first_wait

    def answered(self, now: float) -> None:
        self.heard = max(self.heard, now)

    def patience(self, now: float) -> float:
        """Seconds until silence means that it is stuck."""
        return self.heard + self.faults.rollout_health_check_timeout - now

    def failed(self, cause: str) -> None:
        if self.state is not State.DOWN:
            self.state, self.cause = State.DOWN, cause

    def may_restart(self, version: int) -> bool:
        self.deaths = [past for past in self.deaths if past > version - RESTART_WINDOW] + [version]
        return len(self.deaths) <= self.faults.max_engine_restarts
