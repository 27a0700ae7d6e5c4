"""Loads a checkpoint's tokenizer, and encodes a prompt with the right number of BOS tokens."""

import copy
import json
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from slimerl.config.flags import read_text
from slimerl.config.hub import local_folder
from slimerl.types.errors import UsageError, log

KINDS = {
    "tokenizer.json": "TokenizersBackend",
    "tokenizer.model": "LlamaTokenizer",
    "vocab.json": "AutoTokenizer",
}
TRIAL = "Two plus two\nis 4."


def has_tokenizer(folder: Path) -> bool:
    """With only a config.json, transformers builds an empty tokenizer and says nothing."""
    return any((folder / name).exists() for name in KINDS)


@cache
def load_tokenizer(checkpoint: str) -> Any:
    folder = local_folder(checkpoint, weights=False)
    if not has_tokenizer(folder):
        raise UsageError(f"{checkpoint} has no tokenizer: no tokenizer.json, tokenizer.model or vocab.json")
    import transformers  # slow to import

    # AutoTokenizer picks a class by the model's type and name, and may so replace the file's own pipeline.
    kind = getattr(transformers, next(kind for file, kind in KINDS.items() if (folder / file).exists()))
    try:
        tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
        _name_special_tokens(tokenizer, folder)
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer of {checkpoint}: {error}") from error
    if (decoded := tokenizer.decode(tokenizer.encode(TRIAL, add_special_tokens=False))).strip() != TRIAL:
        log.warning(f"the tokenizer of {checkpoint} turns {TRIAL!r} into {decoded!r}")
    return tokenizer


def _name_special_tokens(tokenizer: Any, folder: Path) -> None:
    """A folder may leave these to its tokenizer's class. config.json has them too."""
    config = json.loads(path.read_bytes()) if (path := folder / "config.json").exists() else {}
    for name in ("bos_token", "eos_token"):
        given = config.get(f"{name}_id")
        token = given[0] if given and isinstance(given, list) else given
        unnamed = getattr(tokenizer, name) is None and name not in tokenizer.init_kwargs
        if unnamed and isinstance(token, int) and token in tokenizer.added_tokens_decoder:
            setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(token))


def encode_prompt(tokenizer: Any, text: str, templated: bool | None = None) -> list[int]:
    """A template's output is encoded as it stands. Other text gets a BOS if the tokenizer adds one.

    Unless `templated` says, text that starts with one of the tokenizer's added tokens is a template's.
    """
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
    bos = tokenizer.bos_token_id
    if templated or bos is None or ids[:1] == [bos] or tokenizer.encode("a")[:1] != [bos]:
        return ids
    opens_a_turn = ids and ids[0] != tokenizer.unk_token_id and ids[0] in tokenizer.added_tokens_decoder
    return ids if templated is None and opens_a_turn else [bos, *ids]


def with_template(tokenizer: Any, path: str | None) -> Any:
    """A tokenizer that renders with the --chat-template file, if there is one."""
    if not path:
        return tokenizer
    twin = copy.copy(tokenizer)
    twin.chat_template = read_text("--chat-template", path)
    try:
        twin.apply_chat_template([{"role": "user", "content": TRIAL}], tokenize=False)
    except TemplateSyntaxError as error:
        raise UsageError(f"--chat-template {path}, line {error.lineno}: {error.message}") from None
    except Exception:  # it may want more than that conversation has, which the prompts will show
        pass
    return twin
