"""Runs the real trainer on gloo ranks forked from one process that has imported Megatron, with no Ray."""

import asyncio
import functools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import torch

from slimerl.algorithms.algorithm import Algorithm
from slimerl.compat.flags import parse
from slimerl.launch.objects import NO_OBJECTS
from slimerl.launch.start import Start
from slimerl.launch.training import trainer_setup, training_algorithm
from slimerl.plan.plan import TrainerSetup
from slimerl.rollout.batch_builder import BatchBuilder
from slimerl.tracking.run_logger import RunLogger
from slimerl.trainer.trainer import Trainer
from slimerl.types.batch import Progress
from slimerl.types.trainer import PassResult
from testkit.plans import inputs_of

TP = "--tensor-model-parallel-size 2"
PP = "--pipeline-model-parallel-size 2"
CP = "--context-parallel-size 2"
EP = "--expert-model-parallel-size 2"
BASE = "--device cpu --load-debug-rollout-data unused --lr 1e-3 --adam-eps 1e-6 --lr-decay-style constant"
PRELOADED = [
    "slimerl_megatron.trainer",
    # Megatron imports these two only when it builds a model.
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.models.mimo.model.base",
    "testkit.ranks",
]


@dataclass(frozen=True)
class Setup(TrainerSetup):
    """A rank's setup, and the driver's algorithm, since here each rank runs the driver's code too."""

    algorithm: Algorithm | None = None


def train(
    model,
    flags,
    rollouts,
    export=None,
    *,
    weights=None,
    resume=None,
    first=0,
    save=None,
    probes=None,
    objects=NO_OBJECTS,
):
    """Train on rollouts, and return each step's metrics. A rollout's last step also has the rollout's.

    `first` is the first rollout's id. With `probes`, the log-prob gap is judged as in a run with engines.
    """
    setup = set_up(model, flags, first + len(rollouts), weights, resume, objects)
    if probes is not None:
        trainer = replace(setup.plan.trainer, max_logprob_gap=5e-3)
        setup = replace(setup, plan=replace(setup.plan, trainer=trainer))
    run = functools.partial(train_on_this_rank, first=first, export=export, save=save, probes=probes or ())
    return on_ranks(len(setup.plan.trainer.slots), run, setup, rollouts)


def set_up(model, flags, rollouts, weights=None, resume=None, objects=NO_OBJECTS):
    """Return what a rank is told. `weights` maps roles to folders, and `resume` is one that `save` wrote."""
    config = parse(f"--hf-checkpoint {model} {BASE} --num-rollout {rollouts} {flags}".split())
    inputs = inputs_of(config, objects)
    plan = inputs.plan
    roles = ["policy", *(role for role in ("reference", "critic", "teacher") if getattr(plan.trainer, role))]
    resumed = {}
    if resume:
        resumed = {role: resume / role for role in roles if (resume / role).exists()}
        resumed["policy"] = resume
    folders = dict.fromkeys(roles, model) | (weights or {}) | resumed
    start = Start(
        weights=folders,
        resumed=frozenset(resumed),
        checkpoint=None,
        run_id="id",
        fresh_optimizer=config.checkpoint.no_load_optim,
    )
    return setup_of(inputs, start, model)


def setup_of(inputs, start, run_dir):
    """Return the product's setup of a rank, with the driver's algorithm beside it."""
    setup = trainer_setup(inputs, start, run_dir)
    return Setup(**vars(setup), algorithm=training_algorithm(inputs))


def on_ranks(count, function, *args):
    """Call a function on `count` ranks, and return rank 0's result. Raise what any rank raises."""
    os.environ |= {"TORCH_COMPILE_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    args = cloudpickle.dumps(args)  # as Ray sends them, so that they may hold closures
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_main, args=(rank, count, Path(folder), function, args))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        try:
            waiting = {process.sentinel: i for i, process in enumerate(ranks)}
            while waiting:
                ended = multiprocessing.connection.wait(waiting, timeout=120)
                assert ended, "the ranks hang"
                result = pickle.loads((Path(folder) / str(waiting.pop(ended[0]))).read_bytes())
                if isinstance(result, BaseException):
                    raise result
            return pickle.loads((Path(folder) / "0").read_bytes())
        finally:
            for process in ranks:
                process.kill()


def _main(rank, count, folder, function, args):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    try:
        result = function(*pickle.loads(args))
        torch.distributed.barrier()
    except torch.distributed.checkpoint.CheckpointException:  # neither an Exception nor picklable
        result = RuntimeError(traceback.format_exc())
    except Exception as error:
        error.add_note(traceback.format_exc())
        result = error
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)


class EveryRankDrives:
    """`Ranks` with no driver process: each rank runs the driver's code too. A step accumulates in `calls`."""

    def __init__(self, rank, calls=1):
        self.rank = rank
        self.calls = calls

    async def all(self, method, *args):
        results = [getattr(self.rank, method.__name__)(*args)] * torch.distributed.get_world_size()
        if len(results) > 1:
            torch.distributed.all_gather_object(results, results[0])
        return results

    async def run(self, method, role, step, shares):
        share = shares[self.rank.data_parallel_rank()]
        results = []
        for i in range(self.calls):
            results += await self.all(method, role, step, share[i :: self.calls])
        return functools.reduce(PassResult.add, results)


def train_on(rank, setup, rollouts, first=0, probes=(), calls=1, early=None):
    """Drive this rank through the rollouts. In each, `early` groups finish one by one before the others."""
    config = setup.config
    plan = setup.plan
    metrics = []
    logger = RunLogger(config, SimpleNamespace(log=metrics.append), None, 0)
    progress = Progress(first + len(rollouts), first, first * plan.trainer.steps_per_rollout)
    trainer = Trainer(config, plan, setup.algorithm, EveryRankDrives(rank, calls), progress, logger)

    async def generate(rollout_id, watcher=None):
        samples = rollouts[rollout_id - first]
        builder = BatchBuilder(config, plan, setup.algorithm, rollout_id, watcher)
        for group in reversed(range(early or 0)):
            builder.add([sample for sample in samples if sample.group_index == group])
            await asyncio.sleep(0)  # the trainer never waits here, so it takes the group at once
        builder.add([sample for sample in samples if sample.group_index >= early] if early else samples)
        return builder.finish({})

    async def run(rollout_id):
        making = trainer.start_during(generate, rollout_id, asyncio.Lock()) if early else generate(rollout_id)
        batch = await making
        await trainer.train(batch, probes)
        metrics[-1] |= batch.metrics

    for rollout_id in range(first, first + len(rollouts)):
        asyncio.run(run(rollout_id))
    return metrics


def train_on_this_rank(setup, rollouts, first=0, export=None, save=None, probes=(), calls=1, early=None):
    """Build the real trainer on this rank and train it. Then save or export it, if a folder is given."""
    from slimerl_megatron.trainer import MegatronTrainer

    rank = MegatronTrainer(setup)
    metrics = train_on(rank, setup, rollouts, first=first, probes=probes, calls=calls, early=early)
    if save:
        rank.save(save)
        rank.finish_save(wait=True)
    if export:
        rank.export(export)
    return metrics
