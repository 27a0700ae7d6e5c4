"""A GPU that is taken in turns never holds the trainer's weights and an engine's cache together."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

from slimerl.loops.stopwatch import Stopwatch
from slimerl.loops.turns import Turns
from slimerl.rollout.health import State
from tests.rollout.stack import in_a_loop, until
from tests.scripted_engine import encode


class Trainer:
    """Keeps account of what is awake, and checks each time that there is room."""

    def __init__(self, engines):
        self.engines, self.awake, self.pushes = engines, set(), 0

    async def all(self, method, parts):
        if method == "wake":
            assert all("kv_cache" in engine.released for engine in self.engines)
        self.awake = self.awake | set(parts) if method == "wake" else self.awake - set(parts)

    async def push(self, engines, version):
        assert self.awake == {"weights"}
        assert not any("weights" in engine.released for engine in self.engines)
        self.pushes += 1
        for engine in engines:
            await engine.client.call("/update_weight_version", {"new_version": str(version)})
            engine.version = version


def turns_of(run):
    for engine in run.fleet.engines:
        engine.plan = replace(engine.plan, colocated=True)
    offloaded, trainer = SimpleNamespace(offload=True, probe_weights=False), Trainer(run.engines)
    turns = Turns(
        SimpleNamespace(trainer=offloaded, generation=offloaded), trainer, run.dispatcher, Stopwatch()
    )
    turns.sync = trainer
    return turns, trainer


@in_a_loop
async def test_a_turn_gives_all_memory_back(stack):
    async with stack(engines=2) as run:
        turns, trainer = turns_of(run)
        async with turns.training():
            assert trainer.awake == {"weights", "optimizer"} and not run.fleet.serving()
            await turns.publish(1)
        assert (trainer.pushes, trainer.awake, len(run.fleet.serving())) == (1, set(), 2)
        assert [engine.released for engine in run.engines] == [set(), set()]


@in_a_loop
async def test_a_new_engine_gets_weights_while_another_is_in_mid_request(stack):
    async with stack(engines=2) as run:
        turns, trainer = turns_of(run)
        new = run.fleet.engines[1]
        new.health.state = State.STALE
        run.engine.hold = lambda job: len(job.tokens) == 3 and len(run.engine.generations) == 1
        request = {"input_ids": encode("Hello"), "sampling_params": {"max_new_tokens": 5}}
        reply = asyncio.create_task(run.dispatcher.generate(request))
        await until(lambda: run.engine.held)
        await turns.welcome([new])
        assert (trainer.pushes, trainer.awake, len(run.fleet.serving())) == (1, set(), 2)
        assert [engine.released for engine in run.engines] == [set(), set()]
        assert len((await reply)["output_ids"]) == 5
