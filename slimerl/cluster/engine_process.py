"""Starts and stops one of our own engines, which may span nodes."""

import asyncio
import contextlib
import itertools
from pathlib import Path

import ray

from slimerl.cluster.host import Host
from slimerl.cluster.placement import Placement
from slimerl.plan.plan import EnginePlan, GenerationPlan
from slimerl.plan.server_flags import as_argv
from slimerl.system.network import LOOPBACK
from slimerl.types.engine import KEY_VARIABLE, SERVER
from slimerl.types.errors import WorkerDied


class EngineProcess:
    def __init__(
        self, placement: Placement, generation: GenerationPlan, engine: EnginePlan, model: Path, logs: Path
    ) -> None:
        self.placement, self.generation, self.name, self.model = placement, generation, engine.name, model
        self.flags = engine.server_flags
        self.parts = [list(slots) for _, slots in itertools.groupby(engine.slots, lambda slot: slot.bundle)]
        self.logs = [logs / f"{self.name}{f'-node-{i}' if i else ''}.log" for i in range(len(self.parts))]
        self.ask, self.bundles = placement.ask, [slots[0].bundle for slots in self.parts]
        self.host = placement.nodes[engine.slots[0].bundle].address
        self.listens_at = LOOPBACK if self.host == ray.util.get_node_ip_address() else self.host

    async def start(self, key: str, seed: int, held: bool = False) -> str:
        """Returns the address at which it will answer. A held one only does its imports until `release`."""
        ask, first = self.ask, self.bundles[0]
        flags = {"model-path": self.model, "tp-size": sum(map(len, self.parts)), "random-seed": seed}
        flags["nccl-port"] = await ask(first, Host.reserve_port, f"{self.name} collectives", self.host)
        if len(self.parts) > 1:
            flags |= {"nnodes": len(self.parts), "dist-init-addr": f"{self.host}:{flags['nccl-port']}"}
        ports = []
        for i, (slots, log) in enumerate(zip(self.parts, self.logs, strict=True)):
            host = LOOPBACK if i else self.listens_at
            ports.append(await ask(slots[0].bundle, Host.reserve_port, self.name, host))
            flags |= {"node-rank": i, "host": host, "port": ports[i]}
            own = {name: (str(value),) for name, value in flags.items()}
            variables = self.placement.variables(slots, self.generation.environment, self.name)
            variables[KEY_VARIABLE] = key
            arguments = ["-m", SERVER, *as_argv(self.flags | own)]
            await ask(slots[0].bundle, Host.start, self.name, arguments, variables, log, held)
        return f"{self.listens_at}:{ports[0]}"

    async def release(self) -> None:
        await asyncio.gather(*(self.ask(bundle, Host.release, self.name) for bundle in self.bundles))

    async def ending(self) -> str | None:
        """How it ended, with the end of its log; None while it runs."""
        for bundle, log in zip(self.bundles, self.logs, strict=True):
            if how := await self.ask(bundle, Host.ending, self.name):
                return f"{how}. The end of {log}:\n{await self.ask(bundle, Host.tail, log)}"
        return None

    async def suspended(self) -> bool:
        """Whether SIGSTOP holds one of its processes."""
        asked = (self.ask(bundle, Host.suspended, self.name) for bundle in self.bundles)
        return any(await asyncio.gather(*asked))

    async def stop(self) -> None:
        with contextlib.suppress(WorkerDied):  # its node took it along
            await asyncio.gather(*(self.ask(bundle, Host.stop, self.name) for bundle in self.bundles))
