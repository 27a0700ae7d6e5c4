"""Admits groups of trajectories as places come free, and books each group on one scheduler."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from slimerl.engine.prefill import Prefill
from slimerl.engine.state import Scheduler
from slimerl.engine.timeline import Timeline


@dataclass(eq=False)
class RequestGroup:
    """Holds what the requests of one group share."""

    aborted: asyncio.Event = field(default_factory=asyncio.Event)  # shared by groups that end together
    size: int = 0  # trajectories that are still being generated
    scheduler: Scheduler | None = None  # its cache holds the group's prompt
    frozen: str | None = None  # the frozen model that the requests are for, or None for the policy
    timeline: Timeline | None = None  # the timeline of the group's rollout
    prefill: Prefill | None = None  # the latest prefill of its prompt


class Admission:
    """Lets groups in, in the order of their arrival, while fewer than `places` trajectories are running.

    So a prompt is prefilled just before it is needed, and a slow engine gets fewer groups.
    """

    def __init__(self, places: int) -> None:
        self._free_places = places  # below zero once a group has taken more than were left
        self._booked: Counter[Scheduler] = Counter()  # how many trajectories each has
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self._free_places > 0

    @property
    def has_queue(self) -> bool:
        return self._queue.locked()

    async def enter(self, group: RequestGroup) -> None:
        """Wait until there is room or the group is aborted, and take a place for each of its trajectories."""
        async with self._queue:
            while group.size and not self.has_room and not group.aborted.is_set():
                self._changed.clear()
                await self._changed.wait()
            self._free_places -= group.size

    def leave(self, group: RequestGroup, count: int) -> None:
        """Free the places of `count` of the group's trajectories."""
        count = min(count, group.size)
        group.size -= count
        if group.scheduler:
            self._booked[group.scheduler] -= count
        self._free_places += count
        self.wake()

    def wake(self) -> None:
        """Make the first waiting group look again whether it has room or was aborted."""
        self._changed.set()

    def book(self, group: RequestGroup, candidates: list[Scheduler]) -> None:
        """Give the group the scheduler that has the fewest trajectories.

        Of equal ones it gets the lowest DP rank, so that a few groups go to different engines.
        """
        chosen = min(candidates, key=lambda each: (self._booked[each], each.load, each.dp_rank))
        if group.scheduler:
            self._booked[group.scheduler] -= group.size
        self._booked[chosen] += group.size
        group.scheduler = chosen
