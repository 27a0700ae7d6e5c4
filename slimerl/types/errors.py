"""The run's logger, and the errors that get one message and no traceback."""

import logging

from slimerl.types.credentials import masked

log = logging.getLogger("slimerl")


class SlimerlError(Exception):
    """A run cannot go on. The command exits with status 1."""

    def __str__(self) -> str:
        return masked(super().__str__())


class UsageError(SlimerlError):
    """An option or an input is refused. The command exits with status 2."""


class DamagedCheckpoint(UsageError):
    """A checkpoint cannot be read."""

    def __init__(self, checkpoint: object, cause: object) -> None:
        super().__init__(str(checkpoint), str(cause))  # both, so that the error can be unpickled

    def __str__(self) -> str:
        checkpoint, cause = self.args
        return masked(f"the checkpoint {checkpoint} is damaged: {cause}")


class WorkerDied(SlimerlError):
    """A process of the job is gone or stuck, so a restart from the last checkpoint may help."""


class Terminated(SlimerlError):
    """SIGTERM ended the command, after any save that was due. It exits with status 143."""


class EnginesFailed(SlimerlError):
    """No engine can finish a request. It ends the run, also when it passes through a plug-in."""


class EngineUnavailable(Exception):
    """An engine gave no answer, or a server error. Asking again may help."""


class EngineGone(EngineUnavailable):
    """Nothing listens at the engine's address."""


class EngineRaised(EngineUnavailable):
    """The engine's handler of the request raised an exception."""


class EngineRefused(SlimerlError):
    """The engine understood the request and refused it: asking again will not help."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class InfrastructureError(Exception):
    """Raise it in an agent, a generate function or a reward to say that a fault is not the model's.

    The sample is then left out of training, and is not scored as a failure.
    """


class RunAgain(Exception):
    """An episode or a reward is to run again. It has not failed, and is counted against nobody."""


class WorkerLost(RunAgain):
    """The node or the worker that ran the episode or the reward is gone."""


class NodeInDoubt(RunAgain):
    """The work failed on another node, whose setup may be the cause. It runs again on the driver's node."""


class CallFailed(Exception):
    """A reward, a generate function or an agent failed. The message holds the traceback or the output.

    `failure` is the cause if the model is to blame, as `Sample.failure` holds it.
    """

    def __init__(self, message: str, failure: str | None = None) -> None:
        super().__init__(message)
        self.failure = failure


class EpisodeFailed(CallFailed):
    """An agent did not end with a reward. `output` is the end of what it printed."""

    MODEL_CAUSES = ("crash", "timeout", "no_reward", "call_limit", "context", "length", "format")
    CAUSES = (*MODEL_CAUSES, "no_call", "infrastructure")

    def __init__(self, cause: str, problem: str, output: str) -> None:
        message = f"{problem}. The end of its output:\n{output}" if output else problem
        super().__init__(message, failure=cause if cause in self.MODEL_CAUSES else None)
        self.cause = cause
        self.problem = problem
        self.output = output

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return type(self), (self.cause, self.problem, self.output)


class PluginExited(SlimerlError):
    """A plug-in raised what would otherwise end the process quietly, or pass for a cancellation."""
