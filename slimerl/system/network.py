"""Finds addresses, interfaces and free ports, and opens torch's rendezvous store."""

import contextlib
import ctypes
import importlib
import ipaddress
import random
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

LOOPBACK = "127.0.0.1"
# Above the ports of Ray's workers. Below torchrun's defaults, Kubernetes' node ports, and those that Linux
# picks by itself.
BLOCK_PORTS = range(20000, 29400)


def address_towards(host: str) -> str:
    """Return our address on the route to a host. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def outward_address(ipv6: bool = False) -> str:
    """Return this machine's address on the interface of its default route, or else on any other.

    A machine with no such address has only loopback.
    """
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    default_interfaces = [route[0] for route in routes if route[1] == "00000000"]
    states = psutil.net_if_stats()
    addresses = psutil.net_if_addrs()
    running_interfaces = [name for name in addresses if name in states and states[name].isup]
    for interface in default_interfaces + running_interfaces:
        for entry in addresses.get(interface, ()):
            if entry.family == (socket.AF_INET6 if ipv6 else socket.AF_INET):
                address = ipaddress.ip_address(entry.address)
                if not address.is_loopback and not address.is_link_local:
                    return entry.address
    return "::1" if ipv6 else LOOPBACK


def interface_variables(address: str) -> dict[str, str]:
    """Return the variables that make SGLang, gloo and NCCL use the interface with this address.

    Left alone, gloo picks an interface by the host's name, and NCCL picks the first suitable interface.
    """
    variables = {"SGLANG_HOST_IP": address}
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            variables["GLOO_SOCKET_IFNAME"] = name
            variables["NCCL_SOCKET_IFNAME"] = f"={name}"  # without the sign, eth1 would match eth10 too
            break
    return variables


class PortBlock:
    """Holds consecutive ports without listening, for servers that will bind them later.

    A server can take any port but the first, which keeps other blocks off this one. The ports are not among
    those that Linux picks by itself. Many programs ask it for a free port, let that go and bind it later, so
    a port that Linux calls free may already be on another program's command line.
    """

    def __init__(self, size: int) -> None:
        starts = list(BLOCK_PORTS[:-size:size])
        random.SystemRandom().shuffle(starts)
        for first in starts:
            with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
                sockets.enter_context(_bind(first, shared=False))
                for port in range(first + 1, first + size):
                    sockets.enter_context(_bind(port, shared=True))
                self.first = first
                self._sockets = sockets.pop_all()
                return
        raise OSError(f"no {size} ports in a row are free from {BLOCK_PORTS.start} to {BLOCK_PORTS[-1]}")

    def close(self) -> None:
        self._sockets.close()


@contextlib.contextmanager
def held_port() -> Iterator[int]:
    """Yield a port for one server to take, and keep it from everyone else until the end of the block."""
    with contextlib.closing(PortBlock(2)) as block:
        yield block.first + 1


def _bind(port: int, shared: bool) -> socket.socket:
    """Bind a port on every interface. If it is `shared`, a server can still bind it and listen."""
    held = socket.socket()
    try:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, shared)
        held.bind(("", port))
    except OSError:
        held.close()
        raise
    return held


def open_store(address: str, members: int, timeout: timedelta) -> Any:
    """Open torch's rendezvous store on a free port, listening at this address only."""
    from torch.distributed import TCPStore

    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        host_name=address,
        port=port,
        world_size=members,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def stop_name_lookups() -> None:
    """Keep torch from asking DNS for the name of each address of a store, even of loopback.

    torch has no switch for this, but gives up for good after one look-up has failed. So this function makes
    a look-up fail: it opens a store in a thread whose resolver is set to send nothing. glibc's RES_OPTIONS
    would not do, since it would also end the look-ups of plug-ins and of NCCL.
    """
    importlib.import_module("torch.distributed")  # here, so that the import still has a working resolver

    def connect_without_dns() -> None:
        libc = ctypes.CDLL(None)
        libc.__res_init()
        libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
        libc.__res_state()[1] = 0  # `retry` of resolv.h, the number of attempts
        open_store(LOOPBACK, 1, timedelta(minutes=1))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(connect_without_dns).result()
