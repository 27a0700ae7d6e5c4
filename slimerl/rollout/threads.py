"""Awaits work across event loops: plug-ins bring their own, and the dispatcher belongs to one."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any


async def on_loop[T](loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Context variables and cancellation carry over."""
    if asyncio.get_running_loop() is loop:
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


@cache
def side_loop(name: str) -> asyncio.AbstractEventLoop:
    """One for each name, on a daemon thread that lasts as long as the process."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:  # a task's sys.exit() ends run_forever, and whoever awaits that task still has to hear
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name=name, daemon=True).start()
    return loop
