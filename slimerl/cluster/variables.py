"""Combines a process's planned environment with what its node already sets."""

import importlib.metadata
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from slimerl.plan.plan import Environment
from slimerl.types.errors import log

ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
INHERITED = ("LD_", "NCCL_", "PYTORCH_", "SGLANG_ENABLE_")  # how the names start that are read here


@dataclass(frozen=True)
class NodeEnvironment:
    variables: dict[str, str]
    memory_saver: str  # torch_memory_saver's library
    cuda_runtime: str  # the folder of torch's libcudart, which that library needs and has no path to


def node_environment() -> NodeEnvironment:
    savers = _installed("torch_memory_saver", "*hook_mode_preload*.so")
    runtimes = _installed("nvidia-cuda-runtime", "libcudart.so.*")
    return NodeEnvironment(
        {name: value for name, value in os.environ.items() if name.startswith(INHERITED)},
        str(next((path for path in savers if "cu13" in path.name), savers[0] if savers else "")),
        str(runtimes[0].parent) if runtimes else "",
    )


def process_variables(
    environment: Environment, node: NodeEnvironment, chosen: Mapping[str, str]
) -> dict[str, str]:
    """What to set over the node's environment. `chosen` holds the user's values for the whole job."""
    variables = {name: chosen.get(name, default) for name, default in environment.defaults.items()}
    variables |= environment.variables
    saver = node.memory_saver if environment.memory_saver else ""
    for name, first, last in (("LD_PRELOAD", saver, ""), ("LD_LIBRARY_PATH", "", node.cuda_runtime)):
        if paths := [each for each in (first, variables.get(name), node.variables.get(name), last) if each]:
            variables[name] = ":".join(dict.fromkeys(paths))
    for name in ALLOCATOR_SETTINGS if environment.ordinary_segments else ():
        settings = (node.variables | variables).get(name, "").replace(" ", "").split(",")
        if "expandable_segments:True" in settings:
            variables[name] = ",".join(x for x in settings if not x.startswith("expandable_segments"))
            _note_once(f"expandable_segments is taken out of {name}: offloading and CUDA IPC cannot use it")
    return variables


@cache
def _note_once(message: str) -> None:
    log.info(message)


def _installed(package: str, pattern: str) -> list[Path]:
    files = (file for found in importlib.metadata.distributions(name=package) for file in found.files or ())
    return sorted(Path(file.locate()) for file in files if file.match(pattern))
