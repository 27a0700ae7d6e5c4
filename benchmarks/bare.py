"""Times the baseline for generation: SGLang's own server, with every flag at its default."""

import asyncio
import contextlib
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from benchmarks import workloads
from benchmarks.workloads import GROUP_SIZE, WHOLE_STEPS, GroupLengths, lengths
from slimerl.cluster import reaper
from slimerl.system.network import held_port
from slimerl.types.errors import EngineUnavailable
from slimerl_sglang.client import SGLangClient

START_SECONDS = 600


def generation() -> dict[str, float]:
    """Return the seconds that the server takes for each workload, after one that warms it up."""
    with _server(workloads.model()) as address:
        return asyncio.run(_time_each_workload(address))


@contextlib.contextmanager
def _server(model: Path) -> Iterator[str]:
    """Start the server, and yield the address at which it will listen."""
    with held_port() as port:
        command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={model}", f"--port={port}"]
        server = reaper.start(command, stdout=subprocess.DEVNULL)
        try:
            yield f"127.0.0.1:{port}"
        finally:
            reaper.stop(server)


async def _time_each_workload(address: str) -> dict[str, float]:
    client = SGLangClient(address, key=None, control_seconds=START_SECONDS)
    until_it_answers = AsyncRetrying(
        retry=retry_if_exception_type(EngineUnavailable),
        stop=stop_after_delay(START_SECONDS),
        wait=wait_fixed(1),
    )
    await until_it_answers(client.check_health, busy=True, seconds=START_SECONDS)
    await _time_workload(client, lengths("agent", seed=1))
    seconds = {name: await _time_workload(client, lengths(name)) for name in WHOLE_STEPS}
    await client.close()
    return seconds


async def _time_workload(client: SGLangClient, groups: list[GroupLengths]) -> float:
    """Prefill each prompt once, and then send all samples as one batch. The reply is not even parsed."""
    rng = random.Random(0)
    prompts = [rng.choices(range(workloads.VOCAB), k=group.prompt) for group in groups]
    counts = [count for group in groups for count in group.responses]
    prefill = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 0}}
    samples = {
        "input_ids": [prompt for prompt in prompts for _ in range(GROUP_SIZE)],
        "sampling_params": [{"max_new_tokens": count, "ignore_eos": True} for count in counts],
        "return_logprob": True,
    }
    await client.flush()
    start = time.perf_counter()
    for request in (prefill, samples):
        await client.call("/generate", request, read=_leave_unread)
    return time.perf_counter() - start


async def _leave_unread(content: bytes) -> None:
    """Skip parsing a reply, which is no part of the engine's time."""
