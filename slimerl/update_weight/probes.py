"""Samples a few tokens from an engine's new weights, for the trainer to check if a rollout has none."""

from slimerl.data.tokenizer import encode_prompt
from slimerl.engine.dispatcher import Dispatcher
from slimerl.engine.pool import Engine
from slimerl.system.concurrency import together
from slimerl.types.sample import Sample

PROMPTS = ("Once upon a time", "The sum of 17 and 25", "def main():", "Water boils at")
COPIES = 2
TOKENS = 8


async def take_probes(dispatcher: Dispatcher, engine: Engine) -> None:
    """The engine must be idle."""
    config, version = dispatcher.config, dispatcher.pool.version
    room = max(dispatcher.pool.plan.max_context - TOKENS, 1)

    async def ask(seed: int, text: str) -> Sample:
        sample = Sample(group_index=0, tokens=encode_prompt(dispatcher.tokenizer, text)[:room])
        sampling = {"temperature": config.sampling.rollout_temperature, "max_new_tokens": TOKENS}
        sampling |= {"ignore_eos": True} | ({"sampling_seed": seed} if engine.seeded else {})
        request = {"input_ids": sample.tokens, "sampling_params": sampling, "return_logprob": True}
        if config.algorithm.use_rollout_routing_replay:
            request["return_routed_experts"] = True
        reply = await engine.client.sample(request)
        tokens, meta = reply["output_ids"], reply["meta_info"]
        meta |= {"engine": engine.name, "token_versions": [version] * len(tokens)}
        sample.append_response_tokens(tokens=tokens, log_probs=meta["log_probs"], meta_info=meta)
        return sample

    engine.probes = await together(ask(seed, text) for seed, text in enumerate(PROMPTS * COPIES))
