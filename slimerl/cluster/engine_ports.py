"""Lays out the block of ports that an engine holds on each of its nodes.

Left alone, SGLang picks a free port for its collectives, lets it go, and binds it many seconds later. Under
DP attention it derives more ports from that of its HTTP server, and so collides with a server beside it.
"""

from slimerl.config.flags import Flags
from slimerl.system.network import LOOPBACK

# Places in the block. Under DP attention, SGLang also binds the 6 ports after that of the collectives, and
# the 13th.
HTTP_PORT = 1
COLLECTIVES_PORT = 2
PORTS = 16


def port_flags(first: int, server_flags: Flags, nodes: int = 1, host: str = LOOPBACK) -> Flags:
    """Return the flags that keep an engine's internal ports inside the block that begins at `first`.

    For an engine of several nodes, `first` and `host` are those of its first node.
    """
    port = first + COLLECTIVES_PORT
    flags: Flags = {"nccl-port": (str(port),)}
    if nodes > 1:
        flags["nnodes"] = (str(nodes),)
        flags["dist-init-addr"] = (f"{host}:{port}",)
    elif "enable-dp-attention" in server_flags:
        flags["dist-init-addr"] = (f"{LOOPBACK}:{port}",)
    return flags
