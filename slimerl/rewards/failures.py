"""Counts the rewards, generate functions or agents that gave nothing, and tells broken from unlucky."""

import copy
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from slimerl.rewards.remote import RemoteError
from slimerl.rewards.worker import RewardTimeout
from slimerl.system.concurrency import exits_as_errors
from slimerl.types.errors import (
    CallFailed,
    EnginesFailed,
    EpisodeFailed,
    PluginExited,
    SlimerlError,
    UsageError,
    log,
)

# Failures in a row that stop the run.
AT_THE_START = 8
ONCE_IT_HAS_WORKED = 64
WHILE_OTHERS_RUN = 4096  # failures come back first, so calls still running may yet succeed
ENOUGH_TO_JUDGE = 64  # samples, for a share of them to mean something


class KeepsFailing(SlimerlError):
    """It ends the run, also when it passes through a plug-in that asked for a reward."""


@dataclass
class _History:
    running: int = 0
    streak: int = 0
    worked: bool = False
    timed_out: bool = False
    causes: set[str] = field(default_factory=set)  # that were shown


class Failures:
    """Of one kind of call. `product` is what such a call gives a sample."""

    def __init__(self, kind: str, product: str, largest_share: float) -> None:
        self._kind, self._product, self._largest_share = kind, product, largest_share
        self._histories: dict[str, _History] = defaultdict(_History)
        self._counts, self._unjudged = (
            Counter[str](),
            Counter[str](),
        )  # since they were last taken; and judged
        self._causes = Counter[str]()  # in the whole run; only agents' failures have any
        self._examples: dict[str, str] = {}  # the last failure of each cause

    def apart(self) -> Self:
        """A view with counts of its own, since rollouts and evaluations overlap. The limits stay shared."""
        view = copy.copy(self)
        view._counts = Counter()
        return view

    @contextmanager
    def watch(self, name: str, samples: int) -> Iterator[None]:
        """Around one call. Swallows and counts its failure, unless the run has to stop."""
        history = self._histories[name]
        history.running += 1
        try:
            with exits_as_errors():
                yield
        except (UsageError, EnginesFailed, KeepsFailing):
            raise
        except RewardTimeout:
            self._counts["timeouts"] += samples
            if not history.timed_out:
                log.warning("The reward %s ran past --reward-timeout. Such samples are not trained.", name)
            history.timed_out = True
        except Exception as error:
            self._fail(name, samples, error)
        else:
            self._counts["worked"] += samples
            history.worked, history.streak = True, 0
        finally:
            history.running -= 1

    def count_empty(self) -> None:
        """A reward returned None or NaN."""
        self._counts["empty"] += 1

    def count_of(self, cause: str) -> float:
        return self._counts[cause]

    def take_counts(self) -> tuple[int, int]:
        """Time-outs and failures. Called after a rollout, when a share of them is too large or not."""
        counts = self._counts.copy()
        self._counts.clear()
        if counts["raised"] and not counts["worked"]:
            raise KeepsFailing(f"no sample got {self._product}. {self._blame()}")
        self._unjudged.update(counts)
        failed = self._unjudged["failed"]
        if (total := failed + self._unjudged["worked"] + self._unjudged["timeouts"]) >= ENOUGH_TO_JUDGE:
            self._unjudged.clear()
            if failed > self._largest_share * total:
                raise KeepsFailing(
                    f"{self._kind} failed for {failed} of {total} samples, above --max-failed-share "
                    f"{self._largest_share:g}. {self._blame()}"
                )
        return counts["timeouts"], counts["failed"] + counts["empty"]

    def _fail(self, name: str, samples: int, error: Exception) -> None:
        history = self._histories[name]
        explained = isinstance(error, CallFailed | RemoteError | PluginExited)
        text = str(error) if explained else "".join(traceback.format_exception(error))
        cause, example = error.cause if isinstance(error, EpisodeFailed) else "", f"{name}:\n{text.rstrip()}"
        self._examples[cause] = example
        self._causes[cause] += samples
        self._counts.update({"failed": samples, cause: samples, "raised": not isinstance(error, RemoteError)})
        if cause not in history.causes:
            log.warning(
                f"{self._kind.capitalize()} failed, so its sample is not trained. "
                f"Later failures are counted. {example}"
            )
        elif cause:
            log.debug(example)
        history.causes.add(cause)
        history.streak += cause != "timeout"  # those of a rollout all come at its end
        limit = ONCE_IT_HAS_WORKED if history.worked else AT_THE_START
        if history.streak >= (limit if history.running == 1 else WHILE_OTHERS_RUN):
            told = self._blame() if cause else example
            raise KeepsFailing(f"{self._kind} failed {history.streak} times in a row. {told}") from None

    def _blame(self) -> str:
        ((cause, count),) = self._causes.most_common(1)
        if not cause:
            return f"The last failure was of {self._examples[cause]}"
        share = f"{count} of {self._causes.total()} failures"
        return f"The commonest cause is {cause}, with {share}. The last was of {self._examples[cause]}"
