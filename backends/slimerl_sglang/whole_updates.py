"""Lets an engine of SGLang 0.5.17 take all buckets of a weight update in one call.

SGLang's routes take one bucket a call, so the driver would make a call for each bucket and engine. With these
hooks the scheduler loops over the buckets itself, and loads each by SGLang's own code. They come through a
pipe from the trainer rank on the same device, or from a broadcast group that several engines share.
"""

import base64
import copy
import socket
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorMetadata

from slimerl.system.broadcast_group import BroadcastGroup
from slimerl.types.engine import SHARED_GROUP
from slimerl.types.trainer import TensorInfo
from slimerl_sglang.hooks import add_hook
from slimerl_sglang.update_format import BUCKET_FORMAT, PIPE_FORMAT

WORKER = "sglang.srt.managers.tp_worker.BaseTpWorker"
POLL_SECONDS = 0.1
STORE_TIMEOUT = timedelta(minutes=5)
GROUP_TIMEOUT = timedelta(days=1)  # the driver's deadline ends a wait sooner, by abandoning the group

type Outcome = tuple[bool, str]  # as SGLang reports it: success, and a message
type Handler = Callable[[Any, Any], Outcome]  # SGLang's own method, of a worker and a request


def register() -> None:
    """Register the hooks, in a scheduler's process."""
    shared = SharedGroup()
    hooks = {
        "update_weights_from_tensor": _update_from_pipe,
        "init_weights_update_group": shared.join,
        "update_weights_from_distributed": shared.update,
        "destroy_weights_update_group": shared.leave,
    }
    for method, hook in hooks.items():
        add_hook(f"{WORKER}.{method}", hook, HookType.AROUND)


def _update_from_pipe(stock: Handler, worker: Any, request: Any) -> Outcome:
    """Load each bucket whose handle comes through this rank's pipe. The trainer's `Pipe` has the protocol."""
    if request.load_format != PIPE_FORMAT:
        return stock(worker, request)
    rank = worker.ps.tp_rank
    one_bucket = copy.copy(request)
    one_bucket.load_format = BUCKET_FORMAT
    try:
        with socket.socket(socket.AF_UNIX) as pipe, pipe.makefile("rb") as lines:
            pipe.connect(request.serialized_named_tensors[rank])

            def read_line() -> bytes:
                line = lines.readline()
                if not line.endswith(b"\n"):
                    raise ConnectionError("the trainer closed its pipe")
                return line

            for _ in range(int(read_line())):
                one_bucket.serialized_named_tensors = {rank: base64.b64decode(read_line())}
                success, message = stock(worker, one_bucket)
                if not success:
                    return success, message
                _synchronize(worker)  # the trainer overwrites the bucket once we answer
                pipe.sendall(b"\n")
    except OSError as error:
        return False, f"the update broke off: {error}"
    return True, "Success"


class SharedGroup:
    """This rank's place in a group that it shares with other engines. It is in one at a time.

    SGLang's own receiver would wait for good if one of the other engines died.
    """

    def __init__(self) -> None:
        self._group: BroadcastGroup | None = None

    def join(self, stock: Handler, worker: Any, request: Any) -> Outcome:
        if not request.group_name.startswith(SHARED_GROUP):
            return stock(worker, request)
        return self._on_all_ranks(worker, lambda: self._join(worker, request))

    def update(self, stock: Handler, worker: Any, request: Any) -> Outcome:
        if not request.group_name.startswith(SHARED_GROUP):
            return stock(worker, request)
        return self._on_all_ranks(worker, lambda: self._receive(worker, request.group_name))

    def leave(self, stock: Handler, worker: Any, request: Any) -> Outcome:
        if not self._group or request.group_name != self._group.name:
            return stock(worker, request)
        self._close()
        return True, "Success"

    def _on_all_ranks(self, worker: Any, action: Callable[[], None]) -> Outcome:
        """Run the action, and report a failure on any of the engine's ranks. SGLang asks only the first."""
        error = None
        try:
            action()
        except (RuntimeError, ValueError) as failure:
            error = str(failure)
            self._close()
        ranks = worker.model_runner.tp_group.cpu_group
        errors: list[str | None] = [None] * ranks.size()
        dist.all_gather_object(errors, error, ranks)
        if failures := [error for error in errors if error is not None]:
            return False, f"the update broke off: {failures[0]}"
        return True, "Success"

    def _join(self, worker: Any, request: Any) -> None:
        self._close()
        store = dist.TCPStore(request.master_address, request.master_port, timeout=STORE_TIMEOUT)
        self._group = BroadcastGroup(
            request.group_name,
            store,
            rank=request.rank_offset + worker.ps.tp_rank,
            size=request.world_size,
            device=_device(worker),
            timeout=GROUP_TIMEOUT,
        )
        _result(self._group, self._group.joined)

    def _receive(self, worker: Any, name: str) -> None:
        group = self._group
        if not group or group.name != name:
            raise ValueError(f"the engine is not in the group {name}")
        for tensors in _result(group, group.broadcast_json()):
            places = _end_to_end(tensors)
            flat = torch.empty(places[-1].end_idx, dtype=torch.uint8, device=_device(worker))
            _synchronize(worker)  # this may be the memory of the last bucket, which is still being loaded
            _result(group, group.broadcast(flat))
            bucket = {"flattened_tensor": flat, "metadata": places}
            updater = worker.model_runner.weight_updater
            success, message = updater.update_weights_from_tensor(bucket, load_format=BUCKET_FORMAT)
            if not success:
                raise RuntimeError(message)
            del flat, bucket

    def _close(self) -> None:
        if self._group:
            self._group.close()
            self._group = None


def _result[T](group: BroadcastGroup, future: Future[T]) -> T:
    """Wait for the future's result, unless the group is abandoned."""
    while wait([future], POLL_SECONDS).not_done:
        if group.is_abandoned():
            raise RuntimeError("another member has abandoned the group")
    return future.result()


def _end_to_end(tensors: list[TensorInfo]) -> list[FlattenedTensorMetadata]:
    places = []
    start = 0
    for name, sizes, dtype_name in tensors:
        shape = torch.Size(sizes)
        dtype = getattr(torch, dtype_name)
        size = shape.numel() * dtype.itemsize
        places.append(
            FlattenedTensorMetadata(
                name=name, shape=shape, dtype=dtype, start_idx=start, end_idx=start + size, numel=size
            )
        )
        start += size
    return places


def _device(worker: Any) -> torch.device:
    if worker.model_runner.device == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _synchronize(worker: Any) -> None:
    if worker.model_runner.device == "cuda":
        torch.cuda.current_stream().synchronize()
