"""The failures that are explained to the user in one message, without a traceback."""


class SlimerlError(Exception):
    """A run cannot go on. The command exits with status 1."""


class UsageError(SlimerlError):
    """An option or an input is refused. The command exits with status 2."""


class WorkerDied(SlimerlError):
    """A process of the job is gone or stuck, so a restart from the last checkpoint may help."""


class Terminated(SlimerlError):
    """SIGTERM ended the run, after a save. The command exits with status 143."""
