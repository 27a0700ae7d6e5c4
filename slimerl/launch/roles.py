"""Wires the parts of a Run together, in the order in which they start. It knows nothing of Ray."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from slimerl.data.pending import PendingGroups
from slimerl.engine.state import Process
from slimerl.launch.bring_up import bring_up, give_first_weights
from slimerl.launch.engines import start_dispatcher
from slimerl.launch.evaluating import start_evaluations
from slimerl.launch.generation import start_context
from slimerl.launch.inputs import Inputs
from slimerl.launch.saving import resume, start_checkpointer, start_sft_data
from slimerl.launch.start import Start
from slimerl.launch.training import training_algorithm
from slimerl.loops.admission import Admission
from slimerl.loops.callbacks import Callbacks
from slimerl.loops.colocation import Colocation
from slimerl.loops.gpu_memory import GpuMemory
from slimerl.loops.recovery import EngineRecovery
from slimerl.loops.run import Run
from slimerl.rollout.manager import RolloutManager
from slimerl.system.garbage import collecting_seldom
from slimerl.system.nodes import ThisMachine
from slimerl.tracking.run_logger import RunLogger
from slimerl.trainer.trainer import Trainer
from slimerl.types.batch import Metrics, Progress
from slimerl.types.nodes import Nodes
from slimerl.types.trainer import Ranks, TrainerRank
from slimerl.update_weight.updater import WeightUpdater


async def start_roles(
    stack: AsyncExitStack,
    inputs: Inputs,
    start: Start,
    logger: RunLogger,
    ranks: Ranks | None,
    processes: dict[str, Process],
    host_memory: Callable[[], Awaitable[Metrics]],
    preflight: Callable[[], Awaitable[None]] | None = None,
    nodes: Nodes | None = None,
) -> Run:
    """Start the trainer, the engines and all that uses them. `stack` stops whatever has started.

    `processes` holds the process of each engine that is ours, by the engine's name. `nodes` run the
    episodes and the rewards.
    """
    plan = inputs.plan
    run_dir = logger.tracker.run_dir
    progress = Progress(total=inputs.num_rollout, trained=start.rollout_id)
    pending = PendingGroups(inputs.new_source())
    resume(start, progress, pending)

    dispatcher = None
    admission = None
    if plan.generation:
        dispatcher = await start_dispatcher(stack, inputs, processes, start.rollout_id)
        stack.enter_context(logger.phases.waiting_for(dispatcher.pool.describe_starts))
        stack.enter_context(logger.phases.showing(dispatcher.monitor.describe))
        admission = Admission(
            dispatcher=dispatcher,
            watch=logger.watch,
            has_trainer=ranks is not None,
            takes_probes=plan.generation.probe_weights,
        )
    memory = GpuMemory(plan=plan, ranks=ranks, dispatcher=dispatcher, watch=logger.watch)
    colocation = Colocation(memory=memory, admission=admission, progress=progress)
    await bring_up(
        inputs=inputs,
        start=start,
        run_dir=run_dir,
        ranks=ranks,
        pool=dispatcher.pool if dispatcher else None,
        memory=memory,
        phases=logger.phases,
        preflight=preflight,
    )

    weights = None
    if dispatcher and ranks:
        weights = WeightUpdater(
            pool=dispatcher.pool,
            ranks=ranks,
            buckets=await ranks.one(0, TrainerRank.buckets),
            hooks=inputs.hooks,
            watch=logger.watch,
            run_dir=run_dir,
        )
        stack.push_async_callback(weights.broadcast.close)
    engines = None
    if admission:
        engines = EngineRecovery(colocation=colocation, admission=admission, weights=weights)
        await give_first_weights(inputs, start, engines)

    with logger.phases.waiting_for("loading environments and rewards"):
        context = await start_context(stack, inputs, pending, dispatcher, nodes or ThisMachine())
    rollouts = RolloutManager(
        context=context,
        prompts=inputs.prompts,
        progress=progress,
        logger=logger,
        keeps_samples=bool(inputs.recipe.callbacks),
        sft_data=start_sft_data(inputs, start),
    )
    checkpoints = start_checkpointer(
        stack, inputs=inputs, start=start, ranks=ranks, pending=pending, progress=progress, watch=logger.watch
    )
    trainer = None
    if ranks:
        trainer = Trainer(
            config=inputs.config,
            plan=plan,
            algorithm=training_algorithm(inputs),
            ranks=ranks,
            progress=progress,
            logger=logger,
        )
    evaluations = start_evaluations(
        inputs=inputs,
        start=start,
        ranks=ranks,
        rollouts=rollouts,
        checkpoints=checkpoints,
        colocation=colocation,
        weights=weights,
    )
    stack.enter_context(collecting_seldom())
    return Run(
        progress=progress,
        rollouts=rollouts,
        colocation=colocation,
        engines=engines,
        trainer=trainer,
        checkpoints=checkpoints,
        weights=weights,
        evaluations=evaluations,
        callbacks=Callbacks(functions=inputs.recipe.callbacks, rollouts=rollouts, logger=logger),
        logger=logger,
        host_memory=host_memory,
    )
