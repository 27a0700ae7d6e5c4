"""Loads a checkpoint's tokenizer, and encodes a prompt with the right number of BOS tokens."""

from functools import cache
from typing import Any

from slimerl.config.hub import local_folder
from slimerl.errors import UsageError


@cache
def load_tokenizer(checkpoint: str) -> Any:
    folder = local_folder(checkpoint)
    # With only a config.json, transformers builds an empty tokenizer and says nothing.
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise UsageError(f"{checkpoint} has no tokenizer: no tokenizer.json, tokenizer.model or vocab.json")
    from transformers import AutoTokenizer  # slow to import

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer of {checkpoint}: {error}") from error


def encode_prompt(tokenizer: Any, text: str, templated: bool | None = None) -> list[int]:
    """A template's output is encoded as it stands. Other text gets a BOS if the tokenizer adds one.

    Unless `templated` says, text that starts with one of the tokenizer's added tokens is a template's.
    """
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
    bos = tokenizer.bos_token_id
    if templated or bos is None or ids[:1] == [bos] or tokenizer.encode("a")[:1] != [bos]:
        return ids
    if (
        templated is None
        and ids
        and ids[0] != tokenizer.unk_token_id
        and ids[0] in tokenizer.added_tokens_decoder
    ):
        return ids
    return [bos, *ids]
