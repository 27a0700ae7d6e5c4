from typing import Any

from slimerl.data import tokenizer


def load_tokenizer(name_or_path: str, trust_remote_code: bool = False, **options: Any) -> Any:
    """A checkpoint's own code is never run: no supported family needs it."""
    if not options:
        return tokenizer.load_tokenizer(name_or_path)
    from transformers import AutoTokenizer  # slow to import

    return AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False, **options)
