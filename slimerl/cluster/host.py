"""The Ray actor that holds one bundle: it knows its node, and keeps the engine processes there."""

import importlib.metadata
import os
import socket
import subprocess
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import psutil
import ray

from slimerl.cluster import warden
from slimerl.cluster.network import LOOPBACK, address_towards, hold_port, interface_variables

TAIL_LINES = 25


@dataclass(frozen=True)
class Site:
    address: str
    gpus: list[str]
    variables: dict[str, str]  # for collectives; those that the node already sets are left out
    preload: str  # LD_PRELOAD as it is here
    memory_saver: str  # torch_memory_saver's library


class Host:
    def __init__(self) -> None:
        self.wardens: dict[str, subprocess.Popen[bytes]] = {}
        self.ports: dict[str, socket.socket] = {}

    def site(self, peer: str | None) -> Site:
        """`peer` is a host outside the cluster that must reach us, even if Ray is on loopback."""
        address = ray.util.get_node_ip_address()
        if peer and address == LOOPBACK:
            address = address_towards(peer)
        variables = {
            name: value for name, value in interface_variables(address).items() if name not in os.environ
        }
        files = importlib.metadata.files("torch_memory_saver") or []
        libraries = sorted(str(file.locate()) for file in files if file.match("*hook_mode_preload*.so"))
        library = next((path for path in libraries if "cu13" in Path(path).name), libraries[0])
        return Site(
            address,
            [str(gpu) for gpu in ray.get_gpu_ids()],
            variables,
            os.environ.get("LD_PRELOAD", ""),
            library,
        )

    def reserve_port(self, name: str, address: str) -> int:
        self.ports[name] = hold_port(address)
        return self.ports[name].getsockname()[1]

    def start(self, name: str, arguments: list[str], variables: dict[str, str], log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self.wardens[name] = warden.start(
                [sys.executable, *arguments], env=os.environ | variables, stdout=output, stderr=output
            )

    def ending(self, name: str) -> str | None:
        status = self.wardens[name].poll()
        return None if status is None else warden.how_it_ended(status)

    def stop(self, name: str) -> None:
        if name in self.wardens:
            warden.stop(self.wardens.pop(name))

    def state(self, pid: int) -> str:
        try:
            return psutil.Process(pid).status()
        except psutil.NoSuchProcess:
            return psutil.STATUS_DEAD

    def tail(self, log: Path, lines: int = TAIL_LINES) -> str:
        if not log.exists():
            return ""
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - 2**17, 0))
            last = deque(file.read().decode(errors="replace").splitlines(), lines)
        return "\n".join(f"  | {line[:300]}" for line in last)

    def memory(self) -> dict[str, float]:
        """Of the node, in GiB. Only the first two can make it run out."""
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        anonymous, shared, cached = (
            int(fields[name].split()[0]) / 2**20 for name in ("AnonPages", "Shmem", "Cached")
        )
        return {"anonymous": anonymous, "shared": shared, "cached": cached - shared}
