"""Runs the head of a private Ray cluster: `python -m slimerl.cluster.head FOLDER CPUS GPUS`.

It writes the cluster's address to FOLDER/address once the cluster is ready, or exits with the cause.

It does not use `ray.init`, whose timeouts are fixed and too short for a busy machine. `ray.init` also
starts an autoscaler and a log monitor, which a private cluster has no use for.
"""

import re
import signal
import socket
import sys
import time
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import get_dashboard_dependency_error
from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port  # type: ignore[attr-defined]

from slimerl.cluster.reaper import how_it_ended
from slimerl.system.network import LOOPBACK, PortBlock

# The raylet waits only 15 s for an agent to report a port that the agent chose, so we choose them.
PORTS = (
    "gcs_server_port",
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
ERROR_LINE = re.compile(r"^\[[^]]* [CE] \d+ \d+\]|\bERROR\b")
NATIVE_FRAME = re.compile(r"\[0x[0-9a-f]+\]")
QUOTED_LINES = 12  # of each of Ray's logs


class HeadNode(Node):
    def start_ray_processes(self) -> None:
        """Start the raylet, and wait until it and its agents are ready or it has ended."""
        settings = self._ray_params
        # The raylet gets the other ports as flags, but reads this port only from the agent's file.
        port = settings.dashboard_agent_listen_port
        persist_port(self.get_session_dir_path(), self.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
        super().start_ray_processes()
        (raylet,) = self.all_processes["raylet"]
        agent_ports = [settings.runtime_env_agent_port]
        if get_dashboard_dependency_error() is None:  # without Ray's extras, this agent opens no port
            agent_ports.append(settings.metrics_agent_port)
        while not (all(map(_is_listening, agent_ports)) and self.get_gcs_client().get_all_node_info()):
            status = raylet.process.poll()
            if status is not None:
                raise RuntimeError(f"Ray's raylet {how_it_ended(status)}")
            time.sleep(0.1)


def main(folder: Path, cpus: int, gpus: int) -> None:
    block = PortBlock(1 + len(PORTS))
    ports = {name: port for port, name in enumerate(PORTS, start=block.first + 1)}
    settings = RayParams(
        node_ip_address=LOOPBACK,
        num_cpus=cpus,
        num_gpus=gpus,
        temp_dir=str(folder),
        include_dashboard=False,
        dashboard_port=None,  # otherwise two jobs on this machine would want the same port
        include_log_monitor=False,
        no_monitor=True,
        **ports,
    )
    try:
        node = HeadNode(
            settings, head=True, shutdown_at_exit=False, spawn_reaper=False, ray_init_cluster=True
        )
    except Exception as error:
        _print_errors(folder / "session_latest" / "logs")  # Ray's logs are deleted when we exit
        sys.exit(f"{type(error).__name__}: {error}")
    (folder / "starting").write_text(node.gcs_address)
    (folder / "starting").rename(folder / "address")
    signal.pause()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _print_errors(logs: Path) -> None:
    for path in sorted(filter(Path.is_file, logs.glob("*"))):
        lines = path.read_text(errors="replace").splitlines()
        if path.suffix == ".err":
            lines = [line for line in lines if line.strip() and not NATIVE_FRAME.search(line)]
        else:
            lines = [line for line in lines if ERROR_LINE.search(line)]
        for line in lines[-QUOTED_LINES:]:
            print(f"{path.name}: {line}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), cpus=int(sys.argv[2]), gpus=int(sys.argv[3]))
