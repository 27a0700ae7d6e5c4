"""Runs rewards in worker processes without blocking the event loop."""

import asyncio
import os
import pickle
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from slimerl.rewards.worker import Worker


class Pool:
    """One thread waits on each busy worker. Time in the queue does not count against a call's limit."""

    def __init__(self, size: int | None) -> None:
        size = size or min(16, max(1, len(os.sched_getaffinity(0)) // 2))
        self._threads = ThreadPoolExecutor(size, "reward")
        self._idle = [Worker() for _ in range(size)]  # a stack, so that no more start than are needed
        self._closed = False

    async def call(
        self,
        path: str,
        arguments: tuple[Any, ...],
        seconds: float,
        imports: Sequence[str] = (),
        **options: Any,
    ) -> tuple[Any, Any]:
        """As Worker.call."""
        pickled, cancelled = pickle.dumps(arguments), threading.Event()

        def abandoned() -> bool:
            return cancelled.is_set() or self._closed or not threading.main_thread().is_alive()

        def run() -> tuple[Any, Any]:
            worker = self._idle.pop()
            try:
                return worker.call(path, pickled, seconds, imports, abandoned, **options)
            finally:
                self._idle.append(worker)

        try:
            return await asyncio.wrap_future(self._threads.submit(run))
        finally:
            cancelled.set()

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        for worker in self._idle:
            worker.kill()
