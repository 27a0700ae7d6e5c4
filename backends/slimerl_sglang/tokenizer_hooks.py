"""Spares SGLang 0.5.17's scheduler a search of the vocabulary for each token that it generates.

The scheduler compares each new token with the tokenizer's `eos_token_id`. transformers looks that id up
again whenever it is read.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookType

from slimerl_sglang.hooks import add_hook


def register() -> None:
    add_hook("sglang.srt.managers.scheduler.Scheduler.init_tokenizer", _keep_eos_id, HookType.AFTER)


def _keep_eos_id(result: None, scheduler: Any) -> None:
    tokenizer = scheduler.tokenizer
    if tokenizer is not None:
        vars(tokenizer)["eos_token_id"] = tokenizer.eos_token_id  # its setter would store only the token
