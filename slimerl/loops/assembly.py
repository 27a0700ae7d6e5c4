"""Starts the roles that a Plan has, runs a loop on them, and stops them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import ray

from slimerl.backend import TrainerSetup
from slimerl.cluster.actor_group import ActorGroup, workers
from slimerl.cluster.engine_process import EngineProcess
from slimerl.cluster.placement import Placement, place
from slimerl.concurrency import cancel, exits_as_errors, together, watched
from slimerl.config.plan import Environment
from slimerl.data.ledger import Ledger
from slimerl.data.source import PromptSource
from slimerl.errors import SlimerlError, Terminated
from slimerl.loops.inputs import Inputs
from slimerl.loops.job import Job
from slimerl.loops.journal import Journal
from slimerl.loops.saving import Saver, restore
from slimerl.loops.start import Start
from slimerl.loops.stopwatch import Stopwatch
from slimerl.loops.turns import Turns
from slimerl.rollout.dispatcher import Dispatcher
from slimerl.rollout.fleet import Fleet, Process
from slimerl.rollout.manager import RolloutManager
from slimerl.rollout.router import serve_router
from slimerl.rollout.weight_sync import WeightSync

log = logging.getLogger("slimerl")

type Loop = Callable[[Job], Awaitable[None]]


class Assembly:
    """One attempt at a run."""

    def __init__(
        self, inputs: Inputs, start: Start, journal: Journal, run_dir: Path, shortage: Callable[[], str]
    ) -> None:
        self.inputs, self.start, self.journal = inputs, start, journal
        self.run_dir, self.shortage = run_dir, shortage
        self.config, self.plan, self.logs = inputs.config, inputs.plan, run_dir / "logs"
        self.stack = contextlib.AsyncExitStack()

    async def run(self, loop: Loop, sigterm: asyncio.Event) -> None:
        async def until_sigterm() -> None:
            await sigterm.wait()
            raise Terminated("stopped by SIGTERM during start-up")

        async with self.stack:
            job = await watched(self._assemble(), until_sigterm())

            async def run_loop() -> None:
                with exits_as_errors():  # inside the task, or a hook's sys.exit() would skip the clean-up
                    await loop(job)

            main = asyncio.ensure_future(run_loop())

            async def finished() -> None:
                await asyncio.wait([main])
                if main.cancelled() and sigterm.is_set():  # by stop_on, which raises once it has saved
                    await asyncio.Future()
                with exits_as_errors():
                    main.result()

            self.stack.push_async_callback(cancel, [main])
            await watched(finished(), job.stop_on(sigterm, main), *self._supervisors(job))

    def _supervisors(self, job: Job) -> list[Awaitable[None]]:
        watchers: list[Awaitable[None]] = [job.trainer.watch()] if job.trainer else []
        if dispatcher := job.turns.dispatcher:

            def report(message: str) -> None:
                self.journal.fault("engine_restart", message, job.trained)

            fleet = dispatcher.fleet
            watchers += [fleet.supervise(engine, job.turns.recover, report) for engine in fleet.engines]
        return watchers

    async def _assemble(self) -> Job:
        config, plan, inputs, start, stack = self.config, self.plan, self.inputs, self.start, self.stack
        ledger, watch = Ledger(inputs.new_source()), Stopwatch()
        if start.checkpoint:
            if isinstance(ledger.source, PromptSource) and start.rollout_id < inputs.num_rollout:
                ledger.source.check_prompts(start.checkpoint.data_state())
            restore(start.checkpoint, ledger)
        external = plan.generation.engines[0].address if plan.generation else None
        peer = urlsplit("//" + external.removeprefix("http://")).hostname if external else None
        placement = await stack.enter_async_context(
            place(plan.reservation, config.faults.placement_timeout, self.shortage, peer)
        )
        trainer = await self._preflight(placement)
        dispatcher = await self._dispatcher(placement) if plan.generation else None
        turns = Turns(plan, trainer, dispatcher, watch)
        await self._load(trainer, turns)

        manager = RolloutManager(config, plan, inputs.args, ledger, inputs.eval_sets, dispatcher)
        stack.push_async_callback(manager.close)
        saver = None
        if trainer and (config.checkpoint.save or config.checkpoint.save_hf):
            saver = Saver(config.checkpoint, trainer, ledger, start)
            stack.push_async_callback(saver.close)
        steps = start.checkpoint.steps if start.checkpoint else 0
        return Job(
            inputs,
            placement,
            manager,
            trainer,
            saver,
            turns,
            self.journal,
            watch,
            trained=start.rollout_id,
            steps=steps,
            saved=start.rollout_id,
        )

    async def _preflight(self, placement: Placement) -> ActorGroup | None:
        """One collective over every device of the job, the engines' too. Returns the trainer's group."""
        plan, faults = self.plan, self.config.faults
        await placement.check_tools(plan.engine_slots, plan.offloaded_slots)
        slots, environment = (
            (plan.trainer.slots, plan.trainer.environment) if plan.trainer else ((), Environment({}))
        )
        ranks = await self.stack.enter_async_context(
            workers(placement, "trainer", slots, environment, self.logs)
        )
        others = [slot for slot in plan.reservation.slots if slot not in slots]
        backend = next(iter(self.config.server_flags.get("attention-backend", ())), None)
        async with workers(
            placement, "preflight", others, replace(environment, memory_saver=False), self.logs
        ) as probes:
            if probes:
                await ActorGroup(placement, ranks + probes, faults).form(backend)
        if not ranks:
            return None
        trainer = ActorGroup(placement, ranks, faults)
        await trainer.form(backend)
        return trainer

    async def _dispatcher(self, placement: Placement) -> Dispatcher:
        config, inputs, generation = self.config, self.inputs, self.plan.generation
        assert generation
        processes: dict[str, Process] = {
            engine.name: EngineProcess(
                placement, generation, engine, inputs.hf_folder, self.logs, ray.util.get_node_ip_address()
            )
            for engine in generation.engines
            if engine.slots
        }
        fleet = Fleet(config, self.plan, processes, self.start.rollout_id)
        self.stack.push_async_callback(fleet.close)
        dispatcher = Dispatcher(fleet, config, inputs.tokenizer)
        self.stack.push_async_callback(dispatcher.close)
        router = serve_router(dispatcher, config.engine.sglang_router_ip, config.engine.sglang_router_port)
        inputs.args.sglang_router_port = await self.stack.enter_async_context(router)
        return dispatcher

    async def _load(self, trainer: ActorGroup | None, turns: Turns) -> None:
        config, plan, inputs, start = self.config, self.plan, self.inputs, self.start
        fleet = turns.dispatcher.fleet if turns.dispatcher else None

        async def load_trainer() -> None:
            if trainer and plan.trainer:
                await trainer.load(
                    TrainerSetup(
                        config,
                        plan,
                        inputs.args,
                        self.run_dir,
                        inputs.hf_folder,
                        start.weights,
                        start.resumed,
                        inputs.total_steps,
                        inputs.end_token,
                    )
                )
                await turns.sleep("weights", "optimizer")
                log.info("the trainer is ready")

        async def start_engines() -> None:
            if fleet:
                await fleet.start()
                log.info(f"{len(fleet.engines)} engine(s) ready")

        log.info(f"starting; the logs are in {self.logs}")
        if plan.generation and plan.generation.start_after_trainer:
            await load_trainer()
            await start_engines()
        else:
            await together([load_trainer(), start_engines()])
        if fleet and trainer:
            turns.sync = WeightSync(
                config, plan, inputs.args, trainer, fleet, await trainer.one(0, "buckets"), self.run_dir
            )
            self.stack.push_async_callback(turns.sync.broadcast.close)
        if fleet:
            ours = all(engine.process for engine in fleet.engines)
            as_loaded = ours and start.weights.get("policy") == inputs.hf_folder
            await turns.welcome(fleet.engines, config.weights.check_weight_update_equal, as_loaded)
            if failed := [engine for engine in fleet.engines if engine not in fleet.serving()]:
                ending = failed[0].process and await failed[0].process.ending()
                raise SlimerlError(
                    f"{failed[0].name} did not take the first weights: it {ending or failed[0].health.cause}"
                )
