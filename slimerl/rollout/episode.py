"""Builds a trajectory from model turns and tool output, as tokens."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from slimerl.data.sample import Sample, Status
from slimerl.data.tokenizer import encode_prompt


@dataclass(frozen=True)
class Setting:
    """What the rollout manager lends to the generation of one group."""

    dispatcher: Any
    max_context: int
    routes: bool = False
    prompt: tuple[Any, list[int]] | None = None  # the group's text and its ids


SETTING: ContextVar[Setting] = ContextVar("setting")


class Episode:
    """For use inside a --custom-generate-function-path function.

    Sampled ids are kept as they are, with their log-probs; they are never encoded again from text. The
    response as a whole, tool output included, stays within sampling_params["max_new_tokens"].
    """

    def __init__(self, sample: Sample, sampling_params: dict[str, Any]) -> None:
        self.sample, self._sampling, self._setting = sample, sampling_params, SETTING.get()
        self.tokenizer = self._setting.dispatcher.tokenizer
        if not sample.tokens:
            text, ids = self._setting.prompt or (None, [])
            sample.tokens = (
                list(ids)
                if ids and text == sample.prompt
                else encode_prompt(self.tokenizer, str(sample.prompt))
            )

    @property
    def over(self) -> bool:
        """Out of tokens, or aborted: the function should return the sample now."""
        return self.sample.status in (Status.TRUNCATED, Status.ABORTED)

    async def generate(self, **sampling: Any) -> str:
        """Appends a model turn and returns its text. Keywords override the sampling parameters."""
        sample, room = self.sample, self._room()
        if room <= 0:
            sample.status = Status.TRUNCATED
            return ""
        sampling = (
            self._sampling | sampling | {"max_new_tokens": min(sampling.get("max_new_tokens", room), room)}
        )
        request = {"input_ids": sample.tokens, "sampling_params": sampling, "return_logprob": True}
        reply = await self._setting.dispatcher.generate(
            request | ({"return_routed_experts": True} if self._setting.routes else {})
        )
        meta = reply["meta_info"]
        log_probs = [entry[0] for entry in meta["output_token_logprobs"]]
        sample.append_response_tokens(
            tokens=reply["output_ids"], log_probs=log_probs, meta_info=meta, text=reply["text"]
        )
        if (
            sample.status is Status.TRUNCATED
            and self._room() > 0
            and len(log_probs) == sampling["max_new_tokens"]
        ):
            sample.status = Status.COMPLETED  # only this turn's own limit was reached
        return reply["text"]

    def observe(self, text: str) -> None:
        """Appends text that the model did not write. It carries no loss."""
        tokens, room = self.tokenizer.encode(text, add_special_tokens=False), max(self._room(), 0)
        if len(tokens) >= room:
            tokens, self.sample.status = tokens[:room], Status.TRUNCATED
            text = self.tokenizer.decode(tokens)
        self.sample.append_response_tokens(tokens=tokens, trainable=False, text=text)

    def _room(self) -> int:
        in_context = self._setting.max_context - len(self.sample.tokens)
        limit = self._sampling.get("max_new_tokens")
        return in_context if limit is None else min(in_context, limit - self.sample.response_length)
