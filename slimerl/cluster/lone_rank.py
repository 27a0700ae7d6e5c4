"""Runs a function of the training backend as the only rank, on this machine's CPU and without Ray.

It gets a process of its own, since a rank on a CPU replaces functions of torch for good.
"""

import logging
import multiprocessing
import os
import pickle
import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from slimerl.plan.plan import ON_A_CPU
from slimerl.system.interpreter import start_interpreter
from slimerl.system.signals import raising_at_sigterm
from slimerl.types.errors import SlimerlError

VARIABLES = ON_A_CPU | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}


def call_on_a_lone_rank(function: str, *args: Any, seconds: float) -> None:
    """Call the function with that dotted name, and raise what it raises. `seconds` is --trainer-timeout."""
    ours, theirs = multiprocessing.Pipe()
    threads = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    with theirs:
        process = start_interpreter(__name__, [theirs.fileno()], threads | dict(os.environ) | VARIABLES)
    try:
        with raising_at_sigterm():  # or else the process would outlive this one
            ours.send_bytes(cloudpickle.dumps((function, args)))
            has_answered = ours.poll(seconds)
        if not has_answered:
            raise SlimerlError(f"the model's process did not finish within --trainer-timeout {seconds:g} s")
        error = ours.recv()
    except (EOFError, ConnectionError):
        raise SlimerlError(
            f"the model's process ended with status {process.wait()}. It needs memory for all of the weights"
        ) from None
    finally:
        ours.close()
        process.kill()
        process.wait()
    if error:
        raise error


def serve(descriptor: int) -> None:
    """Be that process: take one call, and answer with its error or with None."""
    connection = Connection(descriptor)
    logging.disable(logging.WARNING)  # Megatron's warnings would go to the user's console
    for needs_a_gpu in ("transformer_engine", "flashinfer"):  # Megatron would import them
        sys.modules.setdefault(needs_a_gpu, None)  # type: ignore[arg-type]
    try:
        import torch.distributed as dist

        function, args = pickle.loads(connection.recv_bytes())
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        pkgutil.resolve_name(function)(*args)
    except SlimerlError as error:
        connection.send(error)
    except Exception:
        connection.send(RuntimeError(traceback.format_exc()))
    else:
        connection.send(None)
