"""Keeps the engines evenly loaded to the end of a rollout, by choosing requests to move.

The samples of a group tend to be long together, so the engines that drew long groups would finish last.
The DP ranks of one engine are balanced too, since each of its steps waits for the fullest rank.
"""

from collections import Counter
from collections.abc import Collection

from slimerl.engine.resumption import ResumableRequest
from slimerl.engine.running import RunningRequest
from slimerl.engine.state import Scheduler

# A move prefills the request again, which costs about as much as reading its keys for 330 decode steps.
WORTH_MOVING = 512  # tokens that a request must have generated, and must still be allowed
TOLERATED_IMBALANCE = 0.1  # as a share of the busiest scheduler's requests


def choose_moves(
    schedulers: list[Scheduler], oldest_first: Collection[RunningRequest], length: int
) -> list[RunningRequest]:
    """Return the requests that should move, each with its destination set.

    Engines do not tell how far a request is. But a reply has just ended at `length` tokens, so the oldest
    requests are about that far, and in a long tail they have about as far to go.
    """
    if length < WORTH_MOVING:
        return []
    loads = Counter({scheduler: scheduler.load for scheduler in schedulers})
    if not _is_uneven(loads):
        return []
    _count_moves_under_way(loads, oldest_first)
    moves = []
    while _is_uneven(loads):
        ranked = [scheduler for scheduler, _ in loads.most_common()]
        busiest = ranked[0]
        idlest = ranked[-1]
        for running in oldest_first:
            if running.scheduler == busiest and running.resumable and _may_move(running.resumable, length):
                running.resumable.destination = idlest
                loads[busiest] -= 1
                loads[idlest] += 1
                moves.append(running)
                break
        else:
            return moves
    return moves


def _count_moves_under_way(loads: Counter[Scheduler], requests: Collection[RunningRequest]) -> None:
    for running in requests:
        destination = running.resumable.destination if running.resumable else None
        if destination and destination in loads and running.scheduler in loads:
            loads[running.scheduler] -= 1
            loads[destination] += 1


def _is_uneven(loads: Counter[Scheduler]) -> bool:
    most = max(loads.values(), default=0)
    least = min(loads.values(), default=0)
    return most - least >= max(2, TOLERATED_IMBALANCE * most)


def _may_move(resumable: ResumableRequest, length: int) -> bool:
    if resumable.destination or resumable.stateful:
        return False
    if len(resumable.request.tokens) > length:  # a long prompt is better left in its group's shared cache
        return False
    return resumable.max_new_tokens is None or resumable.max_new_tokens >= length + WORTH_MOVING
