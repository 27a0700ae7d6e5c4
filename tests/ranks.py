"""Runs the real trainer on gloo ranks forked from one process that has imported Megatron, with no Ray."""

import asyncio
import functools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

from slimerl.backend import PassResult, TrainerSetup
from slimerl.compat.args import plugin_args
from slimerl.config.flags import parse
from slimerl.config.hardware import this_machine
from slimerl.config.hub import read_architecture
from slimerl.config.planner import make_plan

TP, PP, CP, EP = (
    f"--{name}-parallel-size 2" for name in ("tensor-model", "pipeline-model", "context", "expert-model")
)
BASE = "--device cpu --load-debug-rollout-data unused --lr 1e-3 --adam-eps 1e-6 --lr-decay-style constant"


def train(model, flags, rollouts, export=None, *, weights=None, resume=None, first=0, save=None, probes=None):
    """Returns each step's metrics; a rollout's last step also has the rollout's. `first` is a rollout id.

    With `probes`, the log-prob gap is judged as in a run with engines.
    """
    setup = set_up(model, flags, first + len(rollouts), weights, resume)
    if probes is not None:
        setup = replace(
            setup, plan=replace(setup.plan, trainer=replace(setup.plan.trainer, max_logprob_gap=5e-3))
        )
    trainer = setup.plan.trainer
    return on_ranks(
        len(trainer.slots),
        _train,
        setup,
        rollouts,
        first,
        trainer.steps_per_rollout,
        export,
        save,
        probes or (),
    )


def set_up(model, flags, rollouts, weights=None, resume=None):
    config = parse(f"--hf-checkpoint {model} {BASE} --num-rollout {rollouts} {flags}".split())
    plan = make_plan(config, read_architecture(model), this_machine())
    roles = ["policy", *(role for role in ("reference", "critic", "teacher") if getattr(plan.trainer, role))]
    resumed = {role: resume / role for role in roles if resume and (resume / role).exists()}
    resumed |= {"policy": resume} if resume else {}
    folders = dict.fromkeys(roles, model) | (weights or {}) | resumed
    steps = rollouts * plan.trainer.steps_per_rollout
    return TrainerSetup(config, plan, plugin_args(config), model, model, folders, frozenset(resumed), steps)


def on_ranks(count, function, *args):
    """Rank 0's result. Raises what any rank raises."""
    os.environ |= {"TORCH_COMPILE_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["slimerl_megatron.rank", "slimerl.loops.update", "tests.ranks"])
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
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    try:
        result = function(*args)
        torch.distributed.barrier()
    except torch.distributed.checkpoint.CheckpointException:  # neither an Exception nor picklable
        result = RuntimeError(traceback.format_exc())
    except Exception as error:
        error.add_note(traceback.format_exc())
        result = error
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)


class _EveryRankDrives:
    def __init__(self, rank):
        self.rank = rank

    async def run(self, method, role, step, shares):
        import torch.distributed as dist

        results = [None] * dist.get_world_size()
        dist.all_gather_object(
            results, getattr(self.rank, method)(role, step, shares[self.rank.data_parallel_rank()])
        )
        return functools.reduce(PassResult.add, results)


def _train(setup, rollouts, first, steps, export, save, probes):
    from slimerl.loops.update import Update
    from slimerl_megatron.rank import Rank

    rank, metrics = Rank(setup), []
    for i, samples in enumerate(rollouts, first):
        update = Update(
            setup.config, setup.plan, setup.args, _EveryRankDrives(rank), metrics.append, i, i * steps
        )
        _, summary = asyncio.run(update.run(samples, probes))
        metrics[-1] |= summary
        if (every := setup.config.model.ref_update_interval) and (i + 1) % every == 0:
            rank.refresh_reference()
    if save:
        rank.save(save)
        rank.finish_save(wait=True)
    if export:
        rank.export(export)
    return metrics
