"""Joins the parts of an interrupted generation into one reply, as if it had not been interrupted."""

from array import array
from typing import Any

from slimerl.engine.pool import Engine
from slimerl.engine.stops import Stops
from slimerl.types.engine import Json

SGLANG_DEFAULT_NEW_TOKENS = 128
PER_TOKEN: tuple[str, ...] = (
    "log_probs",
    "output_token_logprobs",
    "output_top_logprobs",
    "output_token_ids_logprobs",
)
PER_TOKEN += ("sampling_masks", "output_token_sampling_mask", "output_token_sampling_logprobs")
ABOUT_THE_PROMPT = ("input_", "prompt_", "cached_")
# The engine keeps their state only within one request, so a reply that uses one starts again.
STATEFUL = {
    "json_schema": None,
    "regex": None,
    "ebnf": None,
    "structural_tag": None,
    "stop_regex": None,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}


class Reply:
    def __init__(
        self, request: Json, tokenizer: Any, end_tokens: frozenset[int], earlier: int | None = None
    ) -> None:
        self.bare = earlier is not None
        self.request, self._sampling = request, request.get("sampling_params") or {}
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self.limit = self._sampling.get("max_new_tokens", SGLANG_DEFAULT_NEW_TOKENS)
        self._earlier: list[int] = request["input_ids"][-earlier:] if earlier else []
        self.destination: Engine | None = None  # while it is being moved
        self._clear()

    def _clear(self) -> None:
        self._tokens: Any = array("q") if self.bare else []
        self._text: str | None = None  # the engine's, if one part was the whole reply
        self._meta: Json = {"finish_reason": {"type": "abort"}, "token_versions": []}
        if self.bare:
            self._meta["log_probs"] = array("d")
        elif self.request.get("return_logprob"):
            self._meta["output_token_logprobs"] = []

    @property
    def finished(self) -> bool:
        return self._meta["finish_reason"]["type"] != "abort"

    @property
    def length(self) -> int:
        return len(self._tokens)

    @property
    def stateful(self) -> bool:
        return any(self._sampling.get(name) not in (None, idle) for name, idle in STATEFUL.items())

    def next_request(self) -> Json:
        if not self._tokens:
            return self.request
        done = len(self._tokens)
        sampling = self._sampling | {
            "max_new_tokens": None if self.limit is None else self.limit - done,
            "min_new_tokens": max((self._sampling.get("min_new_tokens") or 0) - done, 0),
        }
        return self.request | {
            "input_ids": [*self.request["input_ids"], *self._tokens],
            "sampling_params": sampling,
            "logprob_start_len": -1,  # the first part brought the prompt's
        }

    def extend(self, part: Json, engine: str, version: int) -> None:
        new = [] if self.limit == 0 else part.get("output_ids") or []
        before = len(self._tokens)
        for key, value in part["meta_info"].items():
            if key in PER_TOKEN:
                self._meta.setdefault(key, []).extend((value or [])[: len(new)])
            elif not (before and key.startswith(ABOUT_THE_PROMPT)):
                self._meta[key] = value
        self._meta["engine"] = engine
        self._meta["token_versions"] += [version] * len(new)
        self._tokens.extend(new)
        if self.finished and not before and not self._earlier:
            self._text = part.get("text", "")
            return
        self._end_at_missed_stop(before)
        if not self.finished and self.limit and len(self._tokens) >= self.limit:
            self.end("length")
        if not self.finished and self.stateful:
            self._clear()

    def _end_at_missed_stop(self, before: int) -> None:
        stops = Stops(self._sampling, self._tokenizer, self._end_tokens)
        whole, seam = [*self._earlier, *self._tokens], len(self._earlier) + before
        lengths = list(range(seam + 1, min(seam + stops.reach, len(whole)) + 1))
        if not self.finished and len(whole) > seam:
            lengths.append(len(whole))
        if found := stops.first(whole, lengths):
            kept = found[0] - len(self._earlier)
            del self._tokens[kept:]
            for key in self._meta.keys() & {*PER_TOKEN, "token_versions"}:
                del self._meta[key][kept:]
            self._meta["finish_reason"] = {"type": "stop", "matched": found[1]}

    def end(self, reason: str) -> None:
        self._meta["finish_reason"] = {"type": reason}

    def result(self) -> Json:
        return {
            "text": self._decoded() if self._text is None else self._text,
            "output_ids": self._tokens,
            "meta_info": self._meta | {"completion_tokens": len(self._tokens)},
        }

    def _decoded(self) -> str:
        """From the ids, since a character may straddle two parts. Trimmed as SGLang trims it."""
        tokens, matched = [*self._earlier, *self._tokens], self._meta["finish_reason"].get("matched")
        keep_stop = self._sampling.get("no_stop_trim")
        if isinstance(matched, int) and not keep_stop:
            tokens = tokens[:-1]
        skip = self._sampling.get("skip_special_tokens", True)
        text = self._tokenizer.decode(tokens, skip_special_tokens=skip)
        if isinstance(matched, str):
            text, stop, _ = text.partition(matched)
            return text + stop if keep_stop else text
        return text
