import asyncio
from collections.abc import Coroutine
from typing import Any

from slimerl.system.concurrency import side_loop


def run[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Blocks until it is done. Always on one loop, so that a plug-in can keep clients between calls."""
    return asyncio.run_coroutine_threadsafe(coroutine, side_loop("plug-ins")).result()
