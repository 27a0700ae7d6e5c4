"""Samples a few tokens, called probes, from an engine's new weights.

The trainer checks the probes when a rollout has no token that those weights sampled.
"""

from slimerl.data.tokenizer import encode_prompt
from slimerl.engine.dispatcher import Dispatcher
from slimerl.engine.state import Engine, Scheduler
from slimerl.system.concurrency import together
from slimerl.types.generation import Request
from slimerl.types.sample import Sample

PROMPTS = ("Once upon a time", "The sum of 17 and 25", "def main():", "Water boils at")
COPIES = 2
TOKENS = 8


async def take_probes(dispatcher: Dispatcher, engine: Engine) -> None:
    """Sample probes on each DP rank of an idle engine, and store them in `engine.probes`."""
    count = max(len(PROMPTS) * COPIES, engine.dp_size)
    engine.probes = await together(
        _probe(dispatcher, Scheduler(engine, i % engine.dp_size), PROMPTS[i % len(PROMPTS)], seed=i)
        for i in range(count)
    )


async def _probe(dispatcher: Dispatcher, scheduler: Scheduler, text: str, seed: int) -> Sample:
    engine = scheduler.engine
    config = dispatcher.config
    version = dispatcher.pool.version
    longest_prompt = max(dispatcher.pool.plan.max_context - TOKENS, 1)
    tokens = encode_prompt(dispatcher.tokenizer, text)[:longest_prompt]
    sampling = {
        "temperature": config.sampling.rollout_temperature,
        "max_new_tokens": TOKENS,
        "ignore_eos": True,
    }
    if engine.seeded:
        sampling["sampling_seed"] = seed
    with_routes = config.algorithm.use_rollout_routing_replay
    request = Request(tokens=tokens, sampling=sampling, with_routes=with_routes)
    completion = await engine.client.complete(scheduler.addressed(request))
    completion.engine = engine.name
    completion.token_versions = [version] * len(completion.tokens)
    sample = Sample(group_index=0, tokens=tokens)
    sample.append_completion(completion)
    return sample
