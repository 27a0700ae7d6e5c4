"""Measures how far an FP8 cache moves a model's log-probs, and how much of that is due to its keys.

transformers runs the model in fp32 on a CPU, on responses that the model sampled itself. The variable GSM8K
must name the data's folder, as the README of examples/gsm8k says.
"""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks import long_prompts
from slimerl_sglang.decode.fp8_cache import Scales

PROMPTS = 8
RESPONSE_LENGTH = 128

type Rounding = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Text:
    """Holds the tokens of a prompt and of a response to it."""

    prompt: list[int]
    response: list[int]


class RoundingCache(DynamicCache):
    """Rounds keys and values as it stores them."""

    def __init__(self, config: Any, round_keys: Rounding, round_values: Rounding) -> None:
        super().__init__(config=config)
        self._round_keys = round_keys
        self._round_values = round_values

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return super().update(self._round_keys(keys), self._round_values(values), *args, **kwargs)


def to_bf16(states: Tensor) -> Tensor:
    return states.bfloat16().float()


def to_fp8(states: Tensor) -> Tensor:
    """Round one layer's keys or values, which are [1, heads, tokens, size], under an engine's scale."""
    by_token = states[0].transpose(0, 1)
    scales = Scales(states.device)
    scales.choose(by_token, by_token)
    scale = scales.current[0]
    return (to_bf16(states) / scale).to(torch.float8_e4m3fn).float() * scale


CACHES = {
    "bf16": (to_bf16, to_bf16),
    "values in FP8": (to_bf16, to_fp8),
    "keys in FP8": (to_fp8, to_bf16),
    "both in FP8": (to_fp8, to_fp8),
}


def sample(model: Any, checkpoint: str) -> list[Text]:
    """Answer a few prompts at a temperature of 1. No response ends early."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    prompts = itertools.islice(long_prompts.by_kind()["variations"], PROMPTS)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch: Any = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    generated = model.generate(
        **batch,
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        min_new_tokens=RESPONSE_LENGTH,
        max_new_tokens=RESPONSE_LENGTH,
    )
    return [
        Text(prompt=prompt[mask.bool()].tolist(), response=tokens[-RESPONSE_LENGTH:].tolist())
        for prompt, mask, tokens in zip(batch.input_ids, batch.attention_mask, generated, strict=True)
    ]


def log_probs(model: Any, text: Text, cache: RoundingCache | None) -> Tensor:
    """Return the log-probs of the whole vocabulary, at each token of the response."""
    tokens = torch.tensor([text.prompt + text.response[:-1]])
    logits = model(tokens, past_key_values=cache, logits_to_keep=len(text.response)).logits
    return logits[0].log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    checkpoint = parser.parse_args().model
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    texts = sample(model, checkpoint)
    exact = torch.cat([log_probs(model, text, cache=None) for text in texts])
    for name, roundings in CACHES.items():
        rounded = torch.cat(
            [log_probs(model, text, RoundingCache(model.config, *roundings)) for text in texts]
        )
        gap = (rounded.exp() * (rounded - exact).abs()).sum(-1).mean()  # expected, over the engine's draws
        changed = (rounded.argmax(-1) != exact.argmax(-1)).float().mean()
        print(f"{name}: a gap of {gap:.4f}, and another likeliest token at {changed:.1%} of the places")


if __name__ == "__main__":
    main()
