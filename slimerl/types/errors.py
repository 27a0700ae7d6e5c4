"""How a run speaks to the user: its log, and the failures that get one message and no traceback."""

import contextlib
import difflib
import logging
from collections.abc import Iterable, Iterator

from slimerl.types.credentials import masked

log = logging.getLogger("slimerl")


class SlimerlError(Exception):
    """A run cannot go on. The command exits with status 1."""

    def __str__(self) -> str:
        return masked(super().__str__())


class UsageError(SlimerlError):
    """An option or an input is refused. The command exits with status 2."""


class WorkerDied(SlimerlError):
    """A process of the job is gone or stuck, so a restart from the last checkpoint may help."""


class Terminated(SlimerlError):
    """SIGTERM ended the run, after a save. The command exits with status 143."""


class EnginesFailed(SlimerlError):
    """No engine can finish a request. It ends the run, also when it passes through a plug-in."""


class EngineUnavailable(Exception):
    """No answer, or a server error: asking again may help."""


class EngineGone(EngineUnavailable):
    """Nothing listens at its address."""


class EngineRaised(EngineUnavailable):
    """Its handler of the request raised an exception."""


class EngineRefused(SlimerlError):
    """The engine understood the request and refused it: asking again will not help."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class CallFailed(Exception):
    """A reward or a generate function failed, or its process died. The message holds the traceback."""


class EpisodeFailed(CallFailed):
    """An agent gave no trajectory to train on. `output` is the end of what it printed."""

    CAUSES = ("crash", "timeout", "no_reward", "no_call")

    def __init__(self, cause: str, message: str, output: str) -> None:
        super().__init__(f"{message}. The end of its output:\n{output}" if output else message)
        self.cause, self.output = cause, output


class PluginExited(SlimerlError):
    """A plug-in raised what would otherwise end the process quietly, or pass for a cancellation."""


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """A full disk or a missing permission becomes one message."""
    try:
        yield
    except OSError as error:
        raise SlimerlError(f"cannot write {path}: {error.strerror or error}") from None


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about a word that may be misspelt."""
    return "".join(f"; did you mean {prefix}{close}?" for close in difflib.get_close_matches(word, known, 1))


def damaged(checkpoint: object, cause: object) -> UsageError:
    return UsageError(f"the checkpoint {checkpoint} is damaged: {cause}")
