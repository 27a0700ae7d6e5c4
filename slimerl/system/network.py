"""Finds addresses, interfaces and free ports, and opens torch's rendezvous store."""

import ctypes
import importlib
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import psutil

LOOPBACK = "127.0.0.1"


def address_towards(host: str) -> str:
    """Our address on the route to a host. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]


def interface_variables(address: str) -> dict[str, str]:
    """Left alone, gloo picks an interface by the host's name, and NCCL the first that it likes."""
    names = [name for name, known in psutil.net_if_addrs().items() if address in (a.address for a in known)]
    # Without the equals sign, NCCL would take eth1 to mean eth10 as well.
    interface = {"GLOO_SOCKET_IFNAME": names[0], "NCCL_SOCKET_IFNAME": f"={names[0]}"} if names else {}
    return {"SGLANG_HOST_IP": address} | interface


def hold_port(address: str) -> socket.socket:
    """Bound but not listening: the kernel gives the port to no one else, yet a server can still take it."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind((address, 0))
    return held


def open_store(address: str, members: int, timeout: timedelta) -> Any:
    """torch's rendezvous store on a free port, listening at this address only."""
    from torch.distributed import TCPStore

    listener = socket.create_server((address, 0))
    port, fd = listener.getsockname()[1], listener.detach()
    return TCPStore(address, port, members, True, timeout, wait_for_workers=False, master_listen_fd=fd)


def stop_name_lookups() -> None:
    """torch asks DNS for the name of each address of a store, even loopback, until that fails once.

    So one connection is made from a thread whose resolver may not send. torch has no switch for this, and
    glibc's own, RES_OPTIONS, would end the look-ups of every thread, those of plug-ins and NCCL too.
    """
    importlib.import_module("torch.distributed")  # not in that thread

    def connect_without_dns() -> None:
        libc = ctypes.CDLL(None)
        libc.__res_init()
        libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
        libc.__res_state()[1] = 0  # `retry` of resolv.h, the number of attempts
        open_store(LOOPBACK, 1, timedelta(minutes=1))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(connect_without_dns).result()
