"""Runs `slimerl serve`: an engine in the foreground, set up as a job would set up its own."""

import contextlib
import ipaddress
import os
import signal
import socket
import sys
from typing import Literal

from slimerl.cluster import reaper
from slimerl.cluster.engine_ports import PORTS, port_flags
from slimerl.cluster.preflight import missing_tools
from slimerl.config.architecture import Architecture
from slimerl.config.flags import Flags, split_flags
from slimerl.config.hub import local_folder, read_architecture
from slimerl.config.options import EngineOptions
from slimerl.launch.server_check import check_server_flags
from slimerl.plan.cuda_graphs import graph_flags
from slimerl.plan.engine_split import EngineSplit, check_engine_split, engine_split
from slimerl.plan.expert_runner import check_all_to_all, runner_flags
from slimerl.plan.hardware import Node, this_node
from slimerl.plan.plan import Device
from slimerl.plan.process_settings import server_settings
from slimerl.plan.server_flags import as_argv, decode_flags, installed_kernel_flags, server_flags
from slimerl.plan.speculation import Speculation
from slimerl.system.network import PortBlock, interface_variables
from slimerl.types.engine import KEY_VARIABLE, SERVER
from slimerl.types.errors import SlimerlError, UsageError


def serve(
    checkpoint: str,
    host: str,
    port: int,
    device: Device | None,
    tensor: int,
    argv: list[str],
    decode_kernels: bool = True,
    speculate: Literal["auto", "always", "off"] = "auto",
    with_routes: bool = False,
) -> None:
    """Run an engine of `tensor` ranks until it is stopped. `argv` holds the --sglang-* flags."""
    user = _user_flags(argv)
    address = _check_address(host, port)
    node = this_node()
    folder = local_folder(checkpoint)
    model = read_architecture(folder)
    if device is None:
        device = "cuda" if node.gpus else "cpu"
    split = engine_split(user, tensor)
    check_engine_split(split, model, as_stored=True)
    check_all_to_all(split, user, model, device=device, node=node, fp8=False)

    ours: Flags = {
        "model-path": (str(folder),),
        "host": (host,),
        "port": (str(port),),
        "tp-size": (str(tensor),),
    }
    speculation = Speculation(
        choice=speculate,
        model=model,
        device=device,
        ranks=tensor,
        user_flags=user,
        decode_kernels=decode_kernels,
    )
    ours |= speculation.flags()
    if device == "cuda":
        rows = speculation.rows(EngineOptions().sglang_server_concurrency, node)
        ours |= _gpu_flags(user, split, node, model, rows)
    if with_routes:
        ours |= _route_flags(model, split)
    if decode_kernels:
        ours |= decode_flags(user, device, model)
    flags = server_flags(user, device=device, context=model.longest_context, model=model, ours=ours)
    check_server_flags(user)
    if problems := missing_tools(preload=None, compilers=device == "cuda"):
        raise UsageError(f"this machine {problems[0]}")

    settings = server_settings(device, threads=max(node.cpus // tensor, 1))
    variables = settings.defaults | settings.variables
    if not ipaddress.ip_address(address).is_unspecified:
        variables |= interface_variables(address)
    with _listen(host, port):  # so that the block does not include the user's port
        block = PortBlock(PORTS)
    with contextlib.closing(block):
        _run(flags | port_flags(block.first, flags), variables)


def _user_flags(argv: list[str]) -> Flags:
    """Return the --sglang-* flags under SGLang's own names, and refuse any other."""
    flags = {}
    for name, values in split_flags(argv).items():
        if not name.startswith("sglang-"):
            raise UsageError(f"unknown flag --{name}; the server's own flags are spelled --sglang-{name}")
        flags[name.removeprefix("sglang-")] = values
    return flags


def _check_address(host: str, port: int) -> str:
    """Check that the engine can listen there, and needs no key or has one. Return the host's IP address."""
    _listen(host, port).close()
    address = socket.gethostbyname(host)
    if not ipaddress.ip_address(address).is_loopback and not os.environ.get(KEY_VARIABLE):
        raise UsageError(
            f"--host {host} needs a key in {KEY_VARIABLE}: "
            "whoever can update an engine's weights can run code in it"
        )
    return address


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen at {host}:{port}: {error}") from None


def _gpu_flags(user: Flags, split: EngineSplit, node: Node, model: Architecture, rows: int) -> Flags:
    flags = graph_flags(user, split, rows)
    flags |= installed_kernel_flags(user, node, model)
    flags |= runner_flags(split, model, updated=True)  # so that a job can update the engine's weights
    return flags


def _route_flags(model: Architecture, split: EngineSplit) -> Flags:
    """Return the flags with which an engine reports the experts that it chose."""
    if not model.experts:
        raise UsageError("--use-rollout-routing-replay needs a model with experts")
    flags: Flags = {"enable-return-routed-experts": ()}
    if split.data > 1:  # after a prefill in a graph, SGLang reads a DP rank's routes at a wrong offset
        flags["disable-prefill-cuda-graph"] = ()
    return flags


def _run(flags: Flags, variables: dict[str, str]) -> None:
    """Start the server, and stop it with all of its processes when this process is interrupted."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    server = reaper.start([sys.executable, "-m", SERVER, *as_argv(flags)], env=variables | os.environ)
    try:
        raise SlimerlError(f"the engine {reaper.how_it_ended(server.wait())}")
    finally:
        reaper.stop(server)
