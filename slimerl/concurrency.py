"""Ways to wait that asyncio lacks. None wraps an error in a group, and none leaves work running."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import Any

CLEAN_UP_SECONDS = 60


async def together[T](work: Iterable[Awaitable[T]]) -> list[T]:
    """All results. The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def watched[T](main: Awaitable[T], *watchers: Awaitable[Any]) -> T:
    """The result of `main`, unless a watcher, which never returns, raises first."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(each) for each in (main, *watchers)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)


async def in_thread[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """In a daemon thread: a plug-in that never returns must not keep the process from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Returns once they have cleaned up."""
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=CLEAN_UP_SECONDS)
