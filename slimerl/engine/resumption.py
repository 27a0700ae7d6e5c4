"""Resumes a request that was interrupted, and joins its parts into one completion."""

from dataclasses import replace
from typing import Any

from slimerl.engine.state import Scheduler
from slimerl.engine.stops import Stops
from slimerl.types.generation import Completion, Finish, Request

DEFAULT_NEW_TOKENS = 128  # what an engine samples if a request sets no limit
# An engine keeps the state of these parameters only within one request. Each maps to its "off" value.
STATEFUL_SAMPLING = {
    "json_schema": None,
    "regex": None,
    "ebnf": None,
    "structural_tag": None,
    "stop_regex": None,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}


class ResumableRequest:
    """Holds a request and what engines have sampled for it so far."""

    def __init__(self, request: Request, tokenizer: Any, end_tokens: frozenset[int]) -> None:
        self.request = request
        self.max_new_tokens: int | None = request.sampling.get("max_new_tokens", DEFAULT_NEW_TOKENS)
        self.destination: Scheduler | None = None  # while it is being moved there
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._completion = Completion(finish=Finish.ABORT)
        self._has_text = False  # an engine's text is right only if one part was the whole reply

    @property
    def finished(self) -> bool:
        return self._completion.finish is not Finish.ABORT

    @property
    def length(self) -> int:
        return len(self._completion.tokens)

    @property
    def stateful(self) -> bool:
        """Tell whether an interruption makes the request start again from its prompt."""
        sampling = self.request.sampling
        return any(sampling.get(name) not in (None, off) for name, off in STATEFUL_SAMPLING.items())

    def next_request(self) -> Request:
        """Return the request for what is still to be sampled."""
        if not self.length:
            return self.request
        sampling = dict(self.request.sampling)
        sampling["min_new_tokens"] = max((sampling.get("min_new_tokens") or 0) - self.length, 0)
        if self.max_new_tokens is not None:
            sampling["max_new_tokens"] = self.max_new_tokens - self.length
        routes = self._completion.routes  # a part that was aborted in an engine's queue brings none
        return replace(
            self.request,
            tokens=[*self.request.tokens, *self._completion.tokens],
            sampling=sampling,
            routes_from=routes.stop if routes else self.request.routes_from,
            score_from=None,  # the first part brought the prompt's log-probs
        )

    def add(self, part: Completion, engine: str, version: int) -> None:
        """Append what an engine sampled for `next_request` with the weights of that version."""
        part.truncate(0 if self.max_new_tokens == 0 else len(part.tokens))
        part.engine = engine
        part.token_versions = [version] * len(part.tokens)
        before = self.length
        self._completion = _join(self._completion, part) if before else part
        if self.finished and not before and not self.request.continued_tokens:
            self._has_text = True
            return
        self._end_at_missed_stop(before)
        if self.finished:
            return
        if self.max_new_tokens and self.length >= self.max_new_tokens:
            self.end_at_length_limit()
        elif self.stateful:
            self._completion = Completion(finish=Finish.ABORT)

    def end_at_length_limit(self) -> None:
        self._completion.finish = Finish.LENGTH

    def result(self) -> Completion:
        if not self._has_text:
            self._completion.text = self._decode()
        if routes := self._completion.routes:  # the tokens may have been cut at a stop
            self._completion.routes = routes.until(len(self.request.tokens) + self.length - 1)
        return self._completion

    def _whole_reply(self) -> list[int]:
        """Return the reply's tokens, with those that the request continues."""
        prompt = self.request.tokens
        continued = prompt[len(prompt) - self.request.continued_tokens :]
        return [*continued, *self._completion.tokens]

    def _end_at_missed_stop(self, before: int) -> None:
        """Look for a stop just after the first `before` tokens, and at the last token of an aborted part."""
        stops = Stops(self.request.sampling, self._tokenizer, self._end_tokens)
        reply = self._whole_reply()
        seam = self.request.continued_tokens + before
        last_across_seam = min(seam + stops.reach, len(reply))
        lengths = list(range(seam + 1, last_across_seam + 1))
        if not self.finished and len(reply) > seam:
            lengths.append(len(reply))
        for length in lengths:
            stop = stops.at(reply, length)
            if stop is not None:
                self._completion.truncate(length - self.request.continued_tokens)
                self._completion.finish = Finish.STOP
                self._completion.stop = stop
                return

    def _decode(self) -> str:
        """Decode the ids, since a character may straddle two parts, and trim the text as an engine does."""
        sampling = self.request.sampling
        stop = self._completion.stop
        keeps_stop = sampling.get("no_stop_trim")
        tokens = self._whole_reply()
        if isinstance(stop, int) and not keeps_stop:
            tokens = tokens[:-1]
        text = self._tokenizer.decode(tokens, skip_special_tokens=sampling.get("skip_special_tokens", True))
        if not isinstance(stop, str):
            return text
        before_stop, found, _ = text.partition(stop)
        return before_stop + found if keeps_stop else before_stop


def _join(first: Completion, later: Completion) -> Completion:
    """Return the completion that two parts make together. It takes over the first one's lists."""
    masks = first.sampling_masks or later.sampling_masks
    if first.sampling_masks and later.sampling_masks:
        first.sampling_masks.extend(later.sampling_masks)
    routes = first.routes or later.routes
    if first.routes and later.routes:
        routes = first.routes.followed_by(later.routes)
    if first.passthrough and later.passthrough:
        first.passthrough.extend(later.passthrough)
    return replace(
        first,
        finish=later.finish,
        stop=later.stop,
        tokens=first.tokens + later.tokens,
        log_probs=first.log_probs + later.log_probs,
        token_versions=first.token_versions + later.token_versions,
        sampling_masks=masks,
        retractions=first.retractions + later.retractions,
        decode_passes=first.decode_passes + later.decode_passes,
        decoded_tokens=first.decoded_tokens + later.decoded_tokens,
        routes=routes,
        reported_version=later.reported_version,
        engine=later.engine,
    )
