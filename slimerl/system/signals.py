"""Changes signal handlers for a while. Python allows that only on the main thread."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from slimerl.types.errors import Terminated


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def restoring_handler(number: signal.Signals) -> Iterator[None]:
    """Put a signal's handler back at the end, whoever has changed it."""
    before = signal.getsignal(number)
    try:
        yield
    finally:
        if on_main_thread() and before is not None:  # None is a handler that native code has set
            signal.signal(number, before)


@contextlib.contextmanager
def handling(number: signal.Signals, handler: Callable[[], object]) -> Iterator[None]:
    """Call `handler` on this signal. On any thread but the main one, this does nothing."""
    with restoring_handler(number):
        if on_main_thread():
            signal.signal(number, lambda *_: handler())
        yield


def raising_at_sigterm() -> contextlib.AbstractContextManager[None]:
    """Raise Terminated at SIGTERM, which would otherwise end the process before anything is cleaned up."""
    return handling(signal.SIGTERM, _raise_terminated)


def _raise_terminated() -> NoReturn:
    raise Terminated("stopped by SIGTERM")
