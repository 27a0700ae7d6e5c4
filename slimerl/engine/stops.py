"""The stops that an engine misses around an abort.

SGLang does not check the token that it samples as a request is aborted, and looks for a stop string only in
the output of one request. So an end-of-turn token, or a stop string that straddles two parts, is ours to see.
"""

import json
from collections.abc import Iterable
from typing import Any

from slimerl.config.hub import local_folder


def end_tokens(checkpoint: str, tokenizer: Any) -> frozenset[int]:
    """Those at which SGLang ends a reply unasked."""
    found = [tokenizer.eos_token_id, tokenizer.get_added_vocab().get("<|eom_id|>")]
    folder = local_folder(checkpoint, weights=False)
    for file in (folder / "config.json", folder / "generation_config.json"):
        if file.exists():
            ids = json.loads(file.read_bytes()).get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in found if token is not None)


class Stops:
    def __init__(self, sampling: dict[str, Any], tokenizer: Any, ends: frozenset[int]) -> None:
        strings = sampling.get("stop") or []
        self._strings: list[str] = [strings] if isinstance(strings, str) else strings
        self._tokens = () if sampling.get("ignore_eos") else ends.union(sampling.get("stop_token_ids") or ())
        self._tokenizer = tokenizer
        # A token holds at least a byte.
        self.reach = max((len(string.encode()) for string in self._strings), default=0)

    def first(self, tokens: list[int], lengths: Iterable[int]) -> tuple[int, str | int] | None:
        """The first of these lengths at which the reply ends, and what ends it."""
        for length in lengths:
            if self._strings:
                tail = self._tokenizer.decode(tokens[max(length - self.reach - 1, 0) : length])
                for string in self._strings:
                    if string in tail:
                        return length, string
            if tokens[length - 1] in self._tokens:
                return length, tokens[length - 1]
        return None
