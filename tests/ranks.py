"""Runs the real trainer on gloo ranks forked from one process that has imported Megatron, with no Ray."""

import asyncio
import functools
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

from slimerl.backend import PassResult, TrainerSetup
from slimerl.compat.args import plugin_args
from slimerl.config.flags import parse
from slimerl.config.hardware import this_machine
from slimerl.config.hub import read_architecture
from slimerl.config.planner import make_plan

BASE = "--device cpu --load-debug-rollout-data unused --lr 1e-3 --adam-eps 1e-6 --lr-decay-style constant"


def train(model, flags, rollouts, export=None, *, weights=None, resume=None, first=0, save=None):
    """Returns each step's metrics. `first` is the number of the first rollout."""
    config = parse(f"--hf-checkpoint {model} {BASE} --num-rollout {first + len(rollouts)} {flags}".split())
    plan = make_plan(config, read_architecture(model), this_machine())
    trainer = plan.trainer
    roles = {
        "policy": True,
        "reference": trainer.reference,
        "critic": trainer.critic,
        "teacher": trainer.teacher,
    }
    folders = {role: model for role, present in roles.items() if present} | (weights or {})
    resumed = {
        role: resume / role if role == "critic" else resume
        for role in folders.keys() & {"policy", "critic"}
        if resume
    }
    steps = trainer.steps_per_rollout
    setup = TrainerSetup(
        config,
        plan,
        plugin_args(config),
        model,
        model,
        folders | resumed,
        frozenset(resumed),
        config.batch.num_rollout * steps,
    )
    return on_ranks(len(trainer.slots), _train, setup, rollouts, first, steps, export, save)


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


def _train(setup, rollouts, first, steps, export, save):
    from slimerl.loops.update import Update
    from slimerl_megatron.rank import Rank

    rank, metrics = Rank(setup), []
    for i, samples in enumerate(rollouts, first):
        update = Update(
            setup.config, setup.plan, setup.args, _EveryRankDrives(rank), metrics.append, i, i * steps
        )
        asyncio.run(update.run(samples))
    if save:
        rank.save(save)
        rank.finish_save(wait=True)
    if export:
        rank.export(export)
    return metrics
