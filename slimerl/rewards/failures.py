"""Counts the rewards that gave nothing, and tells a broken reward from an unlucky one."""

import logging
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from slimerl.errors import SlimerlError, UsageError
from slimerl.rewards.remote import RemoteError
from slimerl.rewards.worker import Failed, Late

logger = logging.getLogger("slimerl")

# Failures in a row that stop the run.
AT_THE_START = 8
ONCE_IT_HAS_WORKED = 64
WHILE_OTHERS_RUN = 4096  # failures come back first, so calls still running may yet succeed

_COUNTS: ContextVar[Counter[str]] = ContextVar("reward counts")


def count_apart() -> None:
    """This task, and those that it starts, get counts of their own: rollouts and evaluations overlap."""
    _COUNTS.set(Counter())


@dataclass
class _History:
    running: int = 0
    streak: int = 0
    worked: bool = False
    failed: bool = False
    timed_out: bool = False


class Failures:
    def __init__(self) -> None:
        self._histories: dict[str, _History] = defaultdict(_History)
        self._shared: Counter[str] = Counter()
        self._last = ""

    @property
    def _counts(self) -> Counter[str]:
        """Since the metrics were last taken."""
        return _COUNTS.get(self._shared)

    @contextmanager
    def watch(self, name: str, samples: int) -> Iterator[None]:
        """Around one call. Swallows and counts its failure, unless the run has to stop."""
        history = self._histories[name]
        history.running += 1
        try:
            yield
        except UsageError:
            raise
        except Late:
            self._counts["timeouts"] += samples
            if not history.timed_out:
                logger.warning("The reward %s ran past --reward-timeout. Such samples are not trained.", name)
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
        self._counts["failures"] += 1

    def take_metrics(self) -> dict[str, float]:
        counts = self._counts.copy()
        self._counts.clear()
        if counts["raised"] and not counts["worked"]:
            raise SlimerlError(f"no sample got a reward. The last failure was of {self._last}")
        return {f"rollout/reward_{kind}": float(counts[kind]) for kind in ("timeouts", "failures")}

    def _fail(self, name: str, samples: int, error: Exception) -> None:
        history = self._histories[name]
        cause = (
            str(error)
            if isinstance(error, Failed | RemoteError)
            else "".join(traceback.format_exception(error))
        )
        self._last = f"{name}:\n{cause.rstrip()}"
        self._counts["failures"] += samples
        self._counts["raised"] += not isinstance(error, RemoteError)
        if not history.failed:
            logger.warning(
                "A reward failed, so its sample is not trained. Later failures are counted. %s", self._last
            )
        history.failed = True
        history.streak += 1
        limit = ONCE_IT_HAS_WORKED if history.worked else AT_THE_START
        if history.streak >= (limit if history.running == 1 else WHILE_OTHERS_RUN):
            raise SlimerlError(f"a reward failed {history.streak} times in a row. {self._last}") from None
