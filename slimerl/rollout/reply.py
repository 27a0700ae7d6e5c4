"""Joins the parts of an interrupted generation into one reply, as if it had not been interrupted."""

from typing import Any

type Json = dict[str, Any]

SGLANG_DEFAULT_NEW_TOKENS = 128
PER_TOKEN = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")


class Reply:
    def __init__(self, request: Json) -> None:
        self.request, self.sampling = request, request.get("sampling_params") or {}
        self.limit = self.sampling.get("max_new_tokens", SGLANG_DEFAULT_NEW_TOKENS)
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self.meta: Json = {
            "finish_reason": {"type": "abort"},
            "token_versions": [],
            "output_token_logprobs": [],
        }

    @property
    def finished(self) -> bool:
        return self.meta["finish_reason"]["type"] != "abort"

    @property
    def length(self) -> int:
        return len(self.request["input_ids"]) + len(self.tokens)

    def next_request(self) -> Json:
        if not self.tokens:
            return self.request
        sampling = self.sampling | {
            "max_new_tokens": self.limit and self.limit - len(self.tokens),
            "min_new_tokens": max(self.sampling.get("min_new_tokens", 0) - len(self.tokens), 0),
        }
        return self.request | {
            "input_ids": self.request["input_ids"] + self.tokens,
            "sampling_params": sampling,
        }

    def extend(self, part: Json, engine: str, version: int) -> None:
        meta = part["meta_info"]
        new = [] if self.limit == 0 else part.get("output_ids") or []
        joined = {
            key: self.meta.get(key, []) + (meta.get(key) or [])[: len(new)]
            for key in PER_TOKEN
            if key in meta
        }
        # What describes the prompt is true only of the first part.
        prompt = {
            k: v
            for k, v in self.meta.items()
            if self.tokens and k.startswith(("input_", "prompt_", "cached_"))
        }
        self.meta |= meta | joined | prompt | {"engine": engine}
        self.meta["token_versions"] += [version] * len(new)
        self.tokens += new
        self.texts += [part.get("text", "")] * bool(new)
        if not self.finished and self.limit and len(self.tokens) >= self.limit:
            self.end("length")

    def end(self, reason: str) -> None:
        self.meta["finish_reason"] = {"type": reason}

    def result(self, tokenizer: Any) -> Json:
        text = "".join(self.texts)
        if len(self.texts) > 1 or not self.finished:  # a character may straddle two parts
            text = tokenizer.decode(
                self.tokens, skip_special_tokens=self.sampling.get("skip_special_tokens", True)
            )
        return {
            "text": text,
            "output_ids": self.tokens,
            "meta_info": self.meta | {"completion_tokens": len(self.tokens)},
        }
