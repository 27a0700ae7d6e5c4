"""Builds a trajectory from model turns and tool output, as tokens."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from slimerl.data.sample import Sample, Status
from slimerl.data.templates import Template, fit
from slimerl.data.tokenizer import encode_prompt
from slimerl.errors import SlimerlError


@dataclass(frozen=True)
class Setting:
    """What the rollout manager lends to the generation of one trajectory."""

    dispatcher: Any
    max_context: int
    routes: bool = False
    prompt: tuple[Any, list[int]] | None = None  # as it was drawn, and its ids


SETTING: ContextVar[Setting] = ContextVar("setting")


class Episode:
    """For use inside a --custom-generate-function-path function.

    Sampled ids are kept as they are, with their log-probs; they are never encoded again from text. The
    response as a whole, tool output included, stays within sampling_params["max_new_tokens"].
    """

    def __init__(self, sample: Sample, sampling_params: dict[str, Any]) -> None:
        setting = SETTING.get(None)
        if setting is None or setting.dispatcher is None:
            raise SlimerlError("an Episode works only in a generate function, in a run that has engines")
        self.sample, self._sampling, self._setting = sample, sampling_params, setting
        self.tokenizer = setting.dispatcher.tokenizer
        if not sample.tokens:
            sample.tokens = self._prompt_ids()
        if sample.status is Status.ABORTED:  # a partial rollout goes on
            sample.status = Status.PENDING

    @property
    def over(self) -> bool:
        """Out of tokens, or aborted: the function should return the sample now."""
        return self.sample.status in (Status.TRUNCATED, Status.ABORTED)

    async def generate(self, **sampling: Any) -> str:
        """Appends a model turn and returns its text. Keywords override the sampling parameters.

        In a partial rollout, the first call finishes the turn that was cut off, and returns the whole of it.
        """
        sample, room, begun = self.sample, self._room(), self.sample.open_turn
        if not self.over and room <= 0:
            sample.status = Status.TRUNCATED
        if self.over:
            return ""
        turn_limit = sampling.get("max_new_tokens")
        limit = room if turn_limit is None else max(min(turn_limit - begun, room), 0)
        sampling = self._sampling | sampling | {"max_new_tokens": limit}
        request = {"input_ids": sample.tokens, "sampling_params": sampling, "return_logprob": True}
        if self._setting.routes:
            request["return_routed_experts"] = True
        reply = await self._setting.dispatcher.generate(request, begun)

        if begun:  # the reply's text has those tokens too
            skip = sampling.get("skip_special_tokens", True)
            so_far = self.tokenizer.decode(sample.tokens[-begun:], skip_special_tokens=skip)
            sample.response = sample.response.removesuffix(so_far)
        tokens, meta = reply["output_ids"], reply["meta_info"]
        log_probs = [entry[0] for entry in meta["output_token_logprobs"]]
        sample.append_response_tokens(tokens=tokens, log_probs=log_probs, meta_info=meta, text=reply["text"])
        sample.open_turn = begun + len(tokens) if sample.status is Status.ABORTED else 0
        if sample.status is Status.TRUNCATED and len(tokens) == limit < room:
            sample.status = Status.COMPLETED  # only this turn's own limit was reached
        return reply["text"]

    def observe(self, text: str) -> None:
        """Appends text that the model did not write. It carries no loss. Does nothing once `over`."""
        if self.over:
            return
        tokens, room = self.tokenizer.encode(text, add_special_tokens=False), max(self._room(), 0)
        if len(tokens) >= room:
            tokens, self.sample.status = tokens[:room], Status.TRUNCATED
            text = self.tokenizer.decode(tokens)
        self.sample.append_response_tokens(tokens=tokens, trainable=False, text=text)
        self.sample.open_turn = 0

    def _prompt_ids(self) -> list[int]:
        sample = self.sample
        drawn, ids = self._setting.prompt or (None, [])
        if ids and drawn == sample.prompt:
            return list(ids)
        if isinstance(sample.prompt, str):
            return encode_prompt(self.tokenizer, sample.prompt)
        if not (isinstance(sample.prompt, list) and all(isinstance(each, dict) for each in sample.prompt)):
            raise TypeError(f"an Episode needs text or messages in sample.prompt, not {sample.prompt!r:.60}")
        settings = {"tools": sample.metadata.get("tools"), "add_generation_prompt": True}
        template = Template(self.tokenizer, settings | sample.apply_chat_template_kwargs)
        fitted = fit(template, sample.prompt)
        if fitted.lost:
            raise ValueError(f"the chat template drops {fitted.lost[0]}")
        return encode_prompt(self.tokenizer, template(fitted.messages), templated=True)

    def _room(self) -> int:
        in_context = self._setting.max_context - len(self.sample.tokens)
        limit = self._sampling.get("max_new_tokens")
        return in_context if limit is None else min(in_context, limit - self.sample.response_length)


def sampling_params(options: Any) -> dict[str, Any]:
    """SGLang's, from the sampling options or from a plug-in's `args`."""
    return {
        "temperature": options.rollout_temperature,
        "top_p": options.rollout_top_p,
        "top_k": options.rollout_top_k,
        "max_new_tokens": options.rollout_max_response_len,
        "stop": list(options.rollout_stop or ()) or None,
        "stop_token_ids": list(options.rollout_stop_token_ids or ()) or None,
        "skip_special_tokens": options.rollout_skip_special_tokens,
        "no_stop_trim": True,  # the text should show the tokens that are trained
        "spaces_between_special_tokens": False,
    }
