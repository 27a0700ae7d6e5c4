"""Keeps the engines evenly loaded to the end of a rollout, by choosing requests to move.

The samples of a group tend to be long together, so the engines that drew long groups would finish last.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from slimerl.engine.pool import Engine
from slimerl.engine.reply import Reply
from slimerl.types.engine import EngineClient

# A move prefills the request again, which costs about as much as reading its keys for 330 decode steps.
WORTH_MOVING = 512  # tokens that a request has behind it, and may have before it
TOLERATED = 0.1  # of the busiest engine's requests


@dataclass(frozen=True)
class Flight:
    """A request that an engine has."""

    rid: str
    engine: Engine
    client: EngineClient
    aborted: asyncio.Event
    reply: Reply | None  # None for a prefill


def choose_moves(engines: list[Engine], flights: Collection[Flight], length: int) -> Iterator[Flight]:
    """Sets each one's destination. `flights` are oldest first.

    Engines do not tell how far a request is. But a reply has just ended at `length` tokens, so the oldest
    requests are about that far, and in a long tail they have about as far to go.
    """
    loads = Counter({engine: engine.load for engine in engines})
    if length < WORTH_MOVING or not _uneven(loads):
        return
    for flight in flights:
        destination = flight.reply.destination if flight.reply else None
        if destination and destination in loads and flight.engine in loads:
            loads.update({flight.engine: -1, destination: 1})
    while _uneven(loads):
        (busiest, _), *_, (idlest, _) = loads.most_common()
        chosen = next((each for each in flights if each.engine is busiest and _movable(each, length)), None)
        if not (chosen and chosen.reply):
            return
        chosen.reply.destination = idlest
        loads.update({busiest: -1, idlest: 1})
        yield chosen


def _uneven(loads: Counter[Engine]) -> bool:
    most = max(loads.values(), default=0)
    return most - min(loads.values(), default=0) >= max(2, TOLERATED * most)


def _movable(flight: Flight, length: int) -> bool:
    reply = flight.reply
    if not reply or reply.destination or reply.stateful or reply.request.get("return_routed_experts"):
        return False  # a prefill may choose other experts than those that sampled the tokens
    has_room = reply.limit is None or reply.limit >= length + WORTH_MOVING
    return has_room and len(reply.request["input_ids"]) <= length  # a longer prompt is better left shared
