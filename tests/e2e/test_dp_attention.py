"""Real engines of two ranks, with DP attention and with their experts spread over the ranks."""

import asyncio
import contextlib
import socket
import uuid

import pytest

from slimerl.system.network import LOOPBACK, PortBlock
from slimerl.types.engine import connect
from slimerl.types.generation import Request
from slimerl.types.sample import Sample
from testkit import oracle
from tests.e2e.harness import KEY, Server, assert_in_step, grpo, trained

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

SPLIT = "--sglang-enable-dp-attention --sglang-dp-size 2 --sglang-ep-size 2"
PROMPT = list(range(5, 45))
SECONDS = 120
DERIVED_PORT = 234  # how far above its HTTP port SGLang would listen for its ranks


async def sample(client, dp_rank, prompt=PROMPT, length=8):
    sampling = {"max_new_tokens": length, "ignore_eos": True}
    request = Request(tokens=prompt, sampling=sampling, dp_rank=dp_rank)
    return await client.complete(request, SECONDS, uuid.uuid4().hex)


def assert_sampled_from(model, prompt, completion):
    tokens = list(completion.tokens)
    trajectory = Sample(tokens=prompt + tokens, response_length=len(tokens), loss_mask=[1] * len(tokens))
    expected, _ = oracle.log_probs(model, trajectory)
    assert list(completion.log_probs) == pytest.approx(expected.tolist(), abs=1e-4)


async def check_each_rank(client, updated):
    await client.server_info(SECONDS)
    first, second = await asyncio.gather(sample(client, 0), sample(client, 1))
    assert first.tokens != second.tokens  # each rank has its own seed

    await client.flush()
    await client.update_from_disk(updated)
    model = oracle.load(updated)
    in_turn = [await sample(client, dp_rank) for dp_rank in (1, 1, 0)]  # the other rank is idle
    assert [completion.cached_tokens > 0 for completion in in_turn] == [False, True, False]
    for completion in in_turn:
        assert_sampled_from(model, PROMPT, completion)

    prompts = [PROMPT[i:] for i in range(1, 6)]  # three for one rank and two for the other, in one batch
    together = [sample(client, i % 2, prompt, length=3 + 2 * i) for i, prompt in enumerate(prompts)]
    for prompt, completion in zip(prompts, await asyncio.gather(*together), strict=True):
        assert_sampled_from(model, prompt, completion)
    assert len(await client.loads(SECONDS)) == 2


async def check_engine(address, updated):
    client = connect(address, KEY, SECONDS)
    try:
        await check_each_rank(client, updated)
    finally:
        await client.close()


@pytest.fixture
def port_with_a_neighbour():
    """An HTTP port whose derived port is taken, as by a server whose HTTP port is the one before."""
    with contextlib.closing(PortBlock(DERIVED_PORT + 2)) as block:
        port = block.first + 1
        with socket.create_server((LOOPBACK, port + DERIVED_PORT)):
            yield port


def test_each_rank_samples_as_transformers_does_after_an_update(tiny_model, tmp_path, port_with_a_neighbour):
    flags = f"--device cpu --rollout-num-gpus-per-engine 2 {SPLIT}"
    with Server(tiny_model("qwen3_moe"), tmp_path, port_with_a_neighbour, flags=flags) as server:
        asyncio.run(check_engine(server.ready().address, updated=tiny_model("qwen3_moe", seed=1)))


def test_a_job_keeps_its_groups_on_their_ranks_and_replays_their_routes(tiny_model, tmp_path):
    flags = (
        f"{grpo(tiny_model('qwen3_moe'), tmp_path)} --colocate --expert-model-parallel-size 2 "
        f"--rollout-num-gpus-per-engine 2 {SPLIT} --sglang-enable-dp-lm-head --use-rollout-routing-replay "
        "--update-weight-buffer-size 16384 --check-weight-update-equal"
    )
    run = trained(tmp_path / "run", flags)
    assert_in_step(run, 3)
    assert not run.records("events")
    assert min(run.series("rollout/prefix_cache_hit_rate")) > 0.9
