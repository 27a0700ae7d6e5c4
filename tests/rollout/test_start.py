"""The first start of an engine of our own."""

import pytest

from slimerl.errors import SlimerlError
from slimerl.rollout.fleet import Fleet
from slimerl.rollout.greeting import LONG_PROMPT
from tests.e2e.harness import free_port
from tests.rollout.stack import in_a_loop

TAKEN = "exited with status 1. The end of its log: [Errno 98] Address already in use"


class Process:
    """Ends in each of these ways, and then serves."""

    host = "127.0.0.1"

    def __init__(self, address, endings):
        self.address, self.endings, self.seeds = address, endings, []

    async def start(self, key, seed):
        self.seeds.append(seed)
        return f"127.0.0.1:{free_port()}" if await self.ending() else self.address

    async def ending(self):
        return dict(enumerate(self.endings, 1)).get(len(self.seeds))

    async def stop(self): ...


async def start(run, *endings):
    process = Process(run.engine.address, endings)
    fleet = Fleet(run.inputs.config, run.inputs.plan, {"engine-0": process}, 0)
    try:
        await fleet.start()
    finally:
        await fleet.close()
    return process


@in_a_loop
async def test_a_port_that_was_taken_before_the_bind_is_chosen_again(stack):
    async with stack() as run:
        assert len(set((await start(run, TAKEN, TAKEN)).seeds)) == 3


@pytest.mark.parametrize("endings", [[TAKEN] * 3, ["was killed by SIGSEGV"]])
@in_a_loop
async def test_a_start_that_cannot_succeed_is_given_up(stack, endings):
    async with stack() as run:
        with pytest.raises(SlimerlError, match=f"engine-0 did not start: it {endings[-1][:20]}"):
            await start(run, *endings)


@in_a_loop
async def test_a_long_prefill_and_cache_hits_come_before_any_real_request(stack):
    async with stack() as run:
        await start(run)
        first, *later = (request["input_ids"] for request in run.engine.requests)
    assert len(first) == LONG_PROMPT["cpu"]
    assert len(later) == 3 and all(len(ids) > 16 and ids[:-1] == first[: len(ids) - 1] for ids in later)
