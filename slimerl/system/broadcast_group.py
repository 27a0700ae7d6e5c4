"""One member of a process group in which a trainer rank broadcasts to the ranks of engines.

Any member may die, and leave the others waiting. So a thread does all that may block, and each member can
abandon the group, which the others learn from its store.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from slimerl.system.serial_thread import SerialThread

ABANDONED = "slimerl-abandoned"  # a key of the store


class BroadcastGroup:
    """Joins the group in the background. Rank 0 sends."""

    def __init__(
        self, name: str, store: dist.Store, *, rank: int, size: int, device: torch.device, timeout: timedelta
    ) -> None:
        self.name = name
        self._rank = rank
        self._device = device
        # A connection of its own, since joining blocks the other one.
        self._signals: dist.Store = store.clone()  # type: ignore[attr-defined]
        self._group: Any = None
        self._closed = False
        self._failed = False
        self._thread = SerialThread(name)
        self.joined = self._thread.submit(lambda: self._join(store, size, timeout))

    def broadcast(self, data: Tensor) -> Future[None]:
        """Send or fill `data`. On a GPU, no other stream may still be using it."""
        return self._submit(lambda: self._broadcast(data))

    def broadcast_json(self, value: Any = None) -> Future[Any]:
        """Give every member the value that rank 0 passes."""
        return self._submit(lambda: self._broadcast_json(value))

    def is_abandoned(self) -> bool:
        """Tell whether any member has closed the group."""
        try:
            return self._signals.check([ABANDONED])
        except RuntimeError:  # the store has gone with the sender
            return True

    def close(self) -> None:
        """Abandon the group, without waiting for any other member."""
        if self._closed:
            return
        self._closed = True
        with contextlib.suppress(RuntimeError):
            self._signals.set(ABANDONED, "")
        if self._group is not None and self._device.type == "cuda":
            # This ends a kernel that is waiting for a dead member.
            aborting = threading.Thread(target=self._group.abort, daemon=True)
            aborting.start()
            self._thread.submit(aborting.join)
        self._thread.submit(self._leave)
        self._thread.stop()

    def _submit[T](self, transfer: Callable[[], T]) -> Future[T]:
        """Queue a transfer. It is not begun if an earlier one failed.

        A broadcast that fails for one member may have reached the others. They would take the next transfer
        for the rest of the failed one, and gloo aborts a process that gets more bytes than it expects.
        """

        def unless_failed() -> T:
            if self._failed:
                raise RuntimeError(f"an earlier broadcast in the group {self.name} failed")
            try:
                return transfer()
            except Exception:
                self._failed = True
                raise

        return self._thread.submit(unless_failed)

    def _join(self, store: dist.Store, size: int, timeout: timedelta) -> None:
        """Make the group as SGLang does. torch has no public way to make one with another job's processes."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream())
        # By default NCCL's watchdog would end this process when another member dies.
        # A group reads this variable when it is made, so the process's existing groups are not affected.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        group, _ = distributed_c10d._new_process_group_helper(
            size,
            self._rank,
            [],
            dist.Backend("nccl" if self._device.type == "cuda" else "gloo"),
            dist.PrefixStore(self.name, store),
            group_name=distributed_c10d.GroupName(self.name),
            timeout=timeout,
        )
        distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
        self._group = group

    def _leave(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)
            self._group = None

    def _broadcast(self, data: Tensor) -> None:
        self.joined.result()
        if self._closed:
            raise RuntimeError(f"the group {self.name} is closed")
        work = self._group.broadcast(data, 0)
        work.wait()
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
            work.wait()  # only now does it raise if the watchdog ended the kernel

    def _broadcast_json(self, value: Any) -> Any:
        text = bytearray(json.dumps(value).encode())
        length = torch.tensor([len(text)], device=self._device)
        self._broadcast(length)
        if self._rank == 0:
            self._broadcast(torch.frombuffer(text, dtype=torch.uint8).to(self._device))
            return value
        data = torch.empty(int(length), dtype=torch.uint8, device=self._device)
        self._broadcast(data)
        return json.loads(data.cpu().numpy().tobytes())
