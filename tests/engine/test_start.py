"""The first start of an engine of our own."""

import asyncio
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from slimerl.cluster.engine_stage import stage_of
from slimerl.config.hub import read_architecture
from slimerl.engine.pool import EnginePool
from slimerl.engine.router import answer
from slimerl.engine.warmup import LONG_PROMPT, check_model
from slimerl.types.errors import SlimerlError, UsageError
from testkit import tiny
from testkit.stack import PLUGIN, in_a_loop, running, until, write_inputs
from tests.e2e.harness import free_port

TAKEN = "exited with status 1. The end of its log: [Errno 98] Address already in use"


class Process:
    """Ends in each of these ways, and then serves."""

    host = "127.0.0.1"

    def __init__(self, address, endings):
        self.address, self.endings, self.seeds = address, endings, []

    async def start(self, key, seed, held):
        self.seeds.append(seed)
        self.held = held
        return f"127.0.0.1:{free_port()}" if await self.ending() else self.address

    async def release(self):
        self.held = False

    async def ending(self):
        return dict(enumerate(self.endings, 1)).get(len(self.seeds))

    async def stage(self):
        return "loading weights"

    async def suspended(self): ...

    async def stop(self): ...


def pool_with(run, process):
    sets = [each.spec for each in run.inputs.sets]
    return EnginePool(run.inputs.config, run.inputs.plan, {"engine-0": process}, 0, sets=sets)


async def start(run, *endings):
    process = Process(run.engine.address, endings)
    pool = pool_with(run, process)
    try:
        await pool.start()
    finally:
        await pool.close()
    return process


@in_a_loop
async def test_a_port_that_was_taken_before_the_bind_is_chosen_again(stack):
    async with stack() as run:
        assert len(set((await start(run, TAKEN, TAKEN)).seeds)) == 3


@in_a_loop
async def test_an_engine_starts_beside_the_trainer_but_waits_for_the_devices(stack):
    async with stack() as run:
        process, free = Process(run.engine.address, ()), asyncio.Event()
        pool = pool_with(run, process)
        starting = asyncio.create_task(pool.start(free))
        await until(lambda: process.seeds)
        assert process.held and not pool.serving()
        assert pool.describe_starts() == "engine-0: waiting for its devices"
        free.set()
        await starting
        assert not process.held
        await pool.close()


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


def kinds(requests):
    keys = ("temperature", "top_p", "top_k", "min_p")
    return [[key for key in keys if key in request["sampling_params"]] for request in requests]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--rollout-temperature 0.7", []),
        ("--rollout-top-p 0.9 --rollout-top-k 20", [["top_p", "top_k"]]),
        ("--eval-prompt-data few FOLDER/prompts.jsonl --eval-top-p 0.9", [["top_p"]]),
        (
            f"--custom-generate-function-path {PLUGIN}.generate",
            [["temperature"], ["top_p"], ["top_k"], ["min_p"]],
        ),
        (f"--eval-function-path {PLUGIN}.rollout", [["temperature"], ["top_p"], ["top_k"], ["min_p"]]),
    ],
)
@in_a_loop
async def test_each_kind_of_sampling_is_compiled_before_the_health_checks(stack, folder, flags, expected):
    async with stack(flags.replace("FOLDER", str(folder))) as run:
        await start(run)
        assert kinds(run.engine.requests[4:]) == kinds(run.warm_up) == expected


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"max_req_input_len": 122}, "a context of 128 tokens, but this run's samples may have 512"),
        ({"context_length": 300}, "a context of 300 tokens"),
        ({"quantization": "fp8"}, "runs with quantization fp8, which cannot work"),
        ({"dp_size": 2}, "runs with dp_size 2"),
        ({"pp_size": 2}, "pipeline parallelism"),
        ({"speculative_algorithm": "EAGLE"}, "draft model"),
    ],
)
@in_a_loop
async def test_an_external_engine_that_cannot_serve_the_run_is_refused(stack, info, message):
    with pytest.raises(UsageError, match=message):
        async with stack(info=info):
            pass


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "quantised"),
        ({"num_hidden_layers": 5}, "with layers 5"),
    ],
)
@in_a_loop
async def test_an_external_engine_that_our_weights_would_not_fit_is_refused(tmp_path, fields, message):
    async def model_info():
        return {"model_path": str(tiny.config_only(tmp_path / "served", **fields))}

    ours = read_architecture(tiny.config_only(tmp_path / "ours"))
    with pytest.raises(UsageError, match=message):
        await check_model(SimpleNamespace(url="engine", model_info=model_info), ours, updated=True)


@in_a_loop
async def test_deterministic_refuses_an_engine_that_would_ignore_seeds(stack):
    with pytest.raises(SlimerlError, match="runs without --enable-deterministic-inference"):
        async with stack("--deterministic"):
            pass


@in_a_loop
async def test_an_external_engine_that_repacks_experts_is_refused(tmp_path):
    folder = write_inputs(tmp_path, family="qwen3_moe")
    with pytest.raises(UsageError, match="moe_runner_backend flashinfer_trtllm"):
        async with running(folder, info={"moe_runner_backend": "flashinfer_trtllm"}):
            pass


@pytest.mark.parametrize(
    ("flags", "info"),
    [
        ("--rollout-max-prompt-len 100", {"context_length": 128}),
        ("", {"max_req_input_len": 122, "max_total_num_tokens": 128}),
    ],
)
@in_a_loop
async def test_a_short_context_that_the_samples_fit_and_a_small_cache_are_taken(stack, flags, info):
    async with stack(flags, info=info) as run:
        assert len((await run.manager.sample(0)).samples) == 4


@in_a_loop
async def test_a_deterministic_engine_gets_a_seed_for_each_sample(stack, folder):
    def seeds():
        requests, run.engine.requests = run.engine.generations, []
        return sorted(request["sampling_params"]["sampling_seed"] for request in requests)

    flags = (
        f"--rollout-seed 7 --eval-prompt-data few {folder}/prompts.jsonl@[:1] --n-samples-per-eval-prompt 3"
    )
    async with stack(flags, info={"enable_deterministic_inference": True}) as run:
        await run.manager.sample(0)
        assert seeds() == [7, 7, 8, 8]
        await run.manager.sample_evaluation(0)
        assert seeds() == [7, 8, 9]
        await answer(run.dispatcher, {"text": "a", "sampling_params": {"n": 2}})
        await answer(run.dispatcher, {"text": "a", "sampling_params": {"n": 2, "sampling_seed": 3}})
        assert len(set(seeds())) == 4


@in_a_loop
async def test_a_slow_update_from_disk_has_only_its_own_deadline(stack):
    async with stack("--rollout-health-check-interval 0.02 --rollout-health-check-timeout 0.3") as run:
        run.engine.disk_seconds = 1
        await run.pool.call_each(run.pool.engines, lambda e: e.client.call("/update_weights_from_disk", {}))
        assert run.pool.serving() and not run.faults
        run.engine.silent = True
        await until(lambda: run.faults)


@in_a_loop
async def test_weights_stay_on_disk_until_a_second_answer_shows_that_all_ranks_have_them(stack, monkeypatch):
    events = []
    monkeypatch.setattr("slimerl.system.export_folder.remove", lambda folder: events.append("removed"))
    async with stack() as run:
        client = run.pool.engines[0].client
        call = client.call

        async def noting(route, *args, **options):
            reply = await call(route, *args, **options)
            events.append(route)
            return reply

        monkeypatch.setattr(client, "call", noting)
        events.clear()
        await run.update_weights(1)
    loaded = events.index("/update_weights_from_disk")
    assert events[loaded + 1 : loaded + 3] == ["/flush_cache", "removed"]


def test_an_engines_stage_is_read_from_its_own_part_of_the_log_and_from_its_compilers(tmp_path):
    log = tmp_path / "engine-0.log"
    log.write_text("[2026-01-01 10:00:00] max_total_num_tokens=4096, chunked_prefill_size=8192\n")
    start = log.stat().st_size
    stages = [stage_of(os.getpid(), log, start)]
    for line in ("Load weight begin. avail mem=9 GB", "Capture target decode CUDA graph begin. ", "bs=4\r"):
        with log.open("a") as file:
            file.write(f"[2026-01-01 10:00:01 TP0] {line}\n")
        stages.append(stage_of(os.getpid(), log, start))
    assert stages == ["starting its processes", "loading weights", "capturing graphs", "capturing graphs"]

    (tmp_path / "nvcc").symlink_to(shutil.which("cat"))
    with subprocess.Popen([tmp_path / "nvcc"], stdin=subprocess.PIPE):
        assert stage_of(os.getpid(), log, start) == "compiling kernels"
