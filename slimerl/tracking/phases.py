"""Says what a run is doing now, how far it has got, and how long it will take."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NoReturn

from slimerl.tracking import console
from slimerl.types.errors import log

REDRAW_SECONDS = 1.0
LOG_SECONDS = 30.0
REMEMBERED = 20  # rollouts, so that the mean takes in saves and evaluations


@dataclass(eq=False)
class Phase:
    name: str
    began: float
    total: int  # groups, or 0 if it counts nothing
    usual: float | None  # seconds that it took the last time
    done: int = 0

    def advance(self) -> None:
        self.done += 1

    def describe(self, now: float) -> str:
        """The last time predicts better than the count, since the long groups all end late."""
        spent = now - self.began
        by_count = spent * self.total / self.done if self.done else 0
        left = (self.usual if self.usual and self.usual > spent else by_count) - spent
        count = f" {self.done}/{self.total} groups" if self.total else ""
        forecast = f", about {duration(left)} left" if left >= 1 else ""
        return f"{self.name}{count}, {duration(spent)}{forecast}"


class Phases:
    """Several are open at once when generation overlaps training."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._open, self._usual = clock, list[Phase](), dict[str, float]()
        self._steps = deque[float](maxlen=REMEMBERED)

    @contextlib.contextmanager
    def __call__(self, name: str, total: int = 0) -> Iterator[Phase]:
        self._open.append(phase := Phase(name, self._clock(), total, self._usual.get(name)))
        try:
            yield phase
            self._usual[name] = self._clock() - phase.began
        finally:
            self._open.remove(phase)

    def describe(self, older_than: float = 0) -> str:
        now = self._clock()
        return " | ".join(each.describe(now) for each in self._open if now - each.began >= older_than)

    def forecast(self, step_seconds: float, rollouts_left: int) -> str:
        """Of the whole run, after one more rollout has ended."""
        self._steps.append(step_seconds)
        return f"  {duration(fmean(self._steps) * rollouts_left)} left" if rollouts_left > 0 else ""

    async def show(self) -> NoReturn:
        """A terminal has one line that is redrawn. A log gets a line now and then, of long phases."""
        logged = self._clock()
        try:
            while True:
                await asyncio.sleep(REDRAW_SECONDS)
                if self._clock() - logged >= LOG_SECONDS and (line := self.describe(LOG_SECONDS)):
                    logged = self._clock()
                    (log.debug if console.is_terminal() else log.info)(line)
                console.show_status(self.describe())
        finally:
            console.show_status("")


def duration(seconds: float) -> str:
    hours, rest = divmod(round(seconds), 3600)
    minutes, rest = divmod(rest, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
