"""What an engine must show before it joins."""

import asyncio
from pathlib import Path
from typing import Any

from slimerl.config.architecture import Architecture
from slimerl.config.hub import read_architecture
from slimerl.config.plan import Plan
from slimerl.errors import UsageError
from slimerl.rollout.client import EngineClient

LONG_PROMPT = {"cpu": 256, "cuda": 9000}  # on a GPU, more than one chunk of prefill


async def warm_up(client: EngineClient, plan: Plan, max_input: int, seconds: float) -> None:
    """Kernels compile at their first use, and some crash then. Better now than hours into a run."""
    longest = max(1, min(LONG_PROMPT[plan.device], max_input - 8, plan.max_context - 8))
    prompt = [i % plan.model.vocab for i in range(longest)]
    sampling = {"max_new_tokens": 2, "ignore_eos": True}

    async def ask(tokens: list[int]) -> None:
        await client.call(
            "/generate", {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}, seconds
        )

    await ask(prompt)
    await asyncio.gather(*(ask([*prompt[: longest // part], 0]) for part in (1, 2, 3)))  # cache hits, batched


async def check_model(client: EngineClient, info: dict[str, Any], model: Architecture) -> None:
    """SGLang tells the family but not the sizes. Those are compared if its folder is visible from here;
    otherwise the first weight update, or the log-prob gap, refuses a wrong one."""
    served = await client.call("/model_info")
    if (family := served.get("model_type")) not in (None, model.family):
        raise UsageError(f"{client.url} serves a {family} model, but --hf-checkpoint is {model.family}")
    # After an update from disk, model_path names that version's folder, which may be gone.
    folders = (Path(served.get(key) or "") for key in ("model_path", "tokenizer_path"))
    if folder := next((f for f in folders if f.is_absolute() and (f / "config.json").exists()), None):
        for name, theirs in vars(read_architecture(folder)).items():
            if name != "max_positions" and theirs != getattr(model, name):
                raise UsageError(
                    f"{client.url} serves a model with {name} {theirs}, "
                    f"but --hf-checkpoint has {getattr(model, name)}"
                )
    if info.get("pp_size", 1) != 1 or (info.get("dp_size", 1) != 1 and not info.get("enable_dp_attention")):
        raise UsageError(
            f"{client.url} uses pipeline or data parallelism, which SGLang cannot update; list each replica"
        )
