"""Starts and stops one of our own engines, which may span nodes."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ray

from slimerl.cluster.engine_ports import HTTP_PORT, PORTS, port_flags
from slimerl.cluster.host import Host
from slimerl.cluster.placement import Placement
from slimerl.plan.plan import EnginePlan, GenerationPlan, Slot
from slimerl.plan.server_flags import as_argv
from slimerl.system.network import LOOPBACK
from slimerl.types.engine import KEY_VARIABLE, SERVER
from slimerl.types.errors import WorkerDied


@dataclass(frozen=True)
class Part:
    """The slots of an engine on one node, where one server process runs."""

    bundle: int
    slots: list[Slot]
    log: Path


class EngineProcess:
    """The server processes of one engine. The Host of each of its bundles runs one of them."""

    def __init__(
        self, placement: Placement, generation: GenerationPlan, engine: EnginePlan, model: Path, logs: Path
    ) -> None:
        self.placement = placement
        self.generation = generation
        self.engine = engine
        self.name = engine.name
        self.model = model
        self.parts: list[Part] = []
        for bundle, slots in itertools.groupby(engine.slots, lambda slot: slot.bundle):
            suffix = f"-node-{len(self.parts)}" if self.parts else ""
            self.parts.append(Part(bundle, list(slots), logs / f"{self.name}{suffix}.log"))
        self.host = placement.nodes[engine.slots[0].bundle].address
        self.listens_at = LOOPBACK if self.host == ray.util.get_node_ip_address() else self.host

    async def start(self, key: str, seed: int, held: bool = False) -> str:
        """Start the engine, and return its address. A held engine only does its imports until `release`."""
        ask = self.placement.ask
        blocks = [await ask(part.bundle, Host.reserve_ports, self.name, PORTS) for part in self.parts]
        ports = port_flags(blocks[0], self.engine.server_flags, nodes=len(self.parts), host=self.host)
        flags = {
            "model-path": self.model,
            "tp-size": len(self.engine.slots),
            "random-seed": seed,
        }
        for node_rank, part in enumerate(self.parts):
            host = self.listens_at if node_rank == 0 else LOOPBACK
            flags |= {"node-rank": node_rank, "host": host, "port": blocks[node_rank] + HTTP_PORT}
            placed = {name: (str(value),) for name, value in flags.items()}
            arguments = ["-m", SERVER, *as_argv(self.engine.server_flags | ports | placed)]
            variables = self.placement.variables(part.slots, self.generation.process, self.name)
            variables[KEY_VARIABLE] = key
            await ask(part.bundle, Host.start, self.name, arguments, variables, part.log, held)
        return f"{self.listens_at}:{blocks[0] + HTTP_PORT}"

    async def release(self) -> None:
        """Let a held engine take its devices."""
        await self._ask_each_host(Host.release)

    async def ending(self) -> str | None:
        """Return how the engine ended, with the end of its log, or None while it runs."""
        for part in self.parts:
            how = await self.placement.ask(part.bundle, Host.ending, self.name)
            if how:
                tail = await self.placement.ask(part.bundle, Host.tail, part.log)
                return f"{how}. The end of {part.log}:\n{tail}"
        return None

    async def stage(self) -> str:
        """Return how far the engine has got with its start. All its nodes are at the same stage."""
        return await self.placement.ask(self.parts[0].bundle, Host.stage, self.name)

    async def suspended(self) -> bool:
        """Return whether SIGSTOP holds one of the engine's processes."""
        return any(await self._ask_each_host(Host.suspended))

    async def stop(self) -> None:
        with contextlib.suppress(WorkerDied):  # the engine died with its node
            await self._ask_each_host(Host.stop)

    async def _ask_each_host[R](self, method: Callable[[Host, str], R]) -> list[R]:
        calls = [self.placement.ask(part.bundle, method, self.name) for part in self.parts]
        return await asyncio.gather(*calls)
