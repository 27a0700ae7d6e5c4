"""Makes one attempt at a run on Ray: places it, checks its devices, and runs the loop to its end."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from slimerl.cluster.actor_group import ActorGroup, workers
from slimerl.cluster.engine_process import EngineProcess
from slimerl.cluster.nodes import cluster_nodes
from slimerl.cluster.placement import Placement, place
from slimerl.cluster.preflight import DeviceReport
from slimerl.config.hub import local_folder
from slimerl.engine.state import Process
from slimerl.launch.inputs import Inputs
from slimerl.launch.roles import start_roles
from slimerl.launch.start import Start
from slimerl.loops.run import Loop, Run, drive, stop_on, supervise_engines
from slimerl.plan.plan import Plan, ProcessSettings
from slimerl.system.concurrency import cancel, exits_as_errors, watched
from slimerl.system.nodes import ThisMachine
from slimerl.tracking.run_logger import RunLogger
from slimerl.types.batch import Progress
from slimerl.types.errors import Terminated
from slimerl.types.nodes import Nodes


@dataclass(kw_only=True)
class Attempt:
    """One attempt at a run, with its own processes. If a trainer rank dies, the job makes a new attempt."""

    inputs: Inputs
    start: Start
    logger: RunLogger
    loop: Loop
    sigterm: asyncio.Event
    describe_shortage: Callable[[], str]
    """Says what the cluster lacks, while the placement waits."""

    shares_cluster: bool
    once_placed: Callable[[AsyncExitStack, Placement], Awaitable[None]] | None = None
    """Runs before any rank or engine starts. The stack closes before the placement is given back."""
    once_examined: Callable[[dict[str, DeviceReport]], None] | None = None
    """Gets what the preflight found of each device."""

    _ranks: ActorGroup | None = None
    _progress: Progress | None = None

    async def run(self) -> None:
        """Start the processes, run the loop, and stop them all, however the loop ends."""
        phases = self.logger.phases
        async with AsyncExitStack() as stack:
            with phases("starting"):
                run = await watched(self._start(stack), self._raise_on_sigterm(), phases.show())
            self._progress = run.progress
            training = asyncio.ensure_future(self._train(run))
            stack.push_async_callback(cancel, [training])
            watchers = [stop_on(self.sigterm, run, training), phases.show(), *supervise_engines(run)]
            if self._ranks:
                watchers.append(self._ranks.watch())
            await watched(self._wait_for(training), *watchers)

    async def _start(self, stack: AsyncExitStack) -> Run:
        config = self.inputs.config
        plan = self.inputs.plan
        placing = place(
            plan.reservation, config.faults.placement_timeout, self.describe_shortage, _external_host(plan)
        )
        devices = "GPUs" if plan.device == "cuda" else "CPUs"
        with self.logger.phases.waiting_for(f"reserving {devices} from Ray"):
            placement = await stack.enter_async_context(placing)
        with self.logger.phases.waiting_for("checking the nodes' tools"):
            await placement.check_tools(plan.engine_slots, plan.offloaded_slots, plan.deep_ep_slots)
        if self.once_placed:
            await self.once_placed(stack, placement)
        if plan.trainer:
            starting = workers(placement, "trainer", plan.trainer.slots, plan.trainer.process, self._logs)
            members = await stack.enter_async_context(starting)
            self._ranks = ActorGroup(placement, members, config)
        return await start_roles(
            stack,
            inputs=self.inputs,
            start=self.start,
            logger=self.logger,
            ranks=self._ranks,
            processes=self._engine_processes(placement),
            host_memory=placement.host_memory,
            preflight=functools.partial(self._preflight, placement),
            nodes=await self._worker_nodes(stack),
        )

    async def _worker_nodes(self, stack: AsyncExitStack) -> Nodes:
        """Return the nodes that run episodes and rewards."""
        choice = self.inputs.config.cluster.worker_nodes
        if not self.shares_cluster or choice == "driver":
            return ThisMachine()
        following = cluster_nodes(cpu_only=choice == "cpu", on_loss=self._note_lost_node)
        return await stack.enter_async_context(following)

    def _note_lost_node(self, message: str) -> None:
        trained = self._progress.trained if self._progress else self.start.rollout_id
        self.logger.fault("node_failure", message, trained)

    def _engine_processes(self, placement: Placement) -> dict[str, Process]:
        """Return a process, not yet started, for each engine that is not external."""
        generation = self.inputs.plan.generation
        if not generation:
            return {}
        processes: dict[str, Process] = {}
        for engine in generation.engines:
            if engine.slots:
                model = local_folder(engine.frozen.checkpoint) if engine.frozen else self.inputs.hf_folder
                processes[engine.name] = EngineProcess(placement, generation, engine, model, self._logs)
        return processes

    async def _preflight(self, placement: Placement) -> None:
        """Run one collective over every device of the job, and then one over the trainer's alone."""
        plan = self.inputs.plan
        trainer_slots = plan.trainer.slots if plan.trainer else ()
        engine_slots = [slot for slot in plan.reservation.slots if slot not in trainer_slots]
        on_one_node = len({node.address for node in placement.nodes}) == 1
        if plan.device == "cpu" and on_one_node:
            engine_slots = []  # the engines have neither a device nor a link of their own to check
        settings = replace(plan.trainer.process, memory_saver=False) if plan.trainer else ProcessSettings({})
        findings = {}
        async with workers(placement, "preflight", engine_slots, settings, self._logs) as stand_ins:
            if stand_ins:
                trainers = self._ranks.members if self._ranks else []
                findings = await ActorGroup(placement, trainers + stand_ins, self.inputs.config).form()
        if self._ranks:
            findings |= await self._ranks.form()
        if self.once_examined:
            self.once_examined(findings)

    async def _raise_on_sigterm(self) -> NoReturn:
        await self.sigterm.wait()
        raise Terminated("stopped by SIGTERM during start-up")

    async def _train(self, run: Run) -> None:
        with exits_as_errors():  # inside the task, or a hook's sys.exit() would skip the clean-up
            await drive(run, self.loop)

    async def _wait_for(self, training: asyncio.Future[None]) -> None:
        await asyncio.wait([training])
        if training.cancelled() and self.sigterm.is_set():
            await asyncio.Future()  # `stop_on` cancelled the training, and will raise once it has saved
        with exits_as_errors():
            training.result()

    @property
    def _logs(self) -> Path:
        return self.logger.tracker.run_dir / "logs"


def _external_host(plan: Plan) -> str | None:
    """Return the host of the first external engine, which the trainer must be able to reach."""
    address = plan.generation.engines[0].address if plan.generation else None
    if not address:
        return None
    return urlsplit("//" + address.removeprefix("http://")).hostname
