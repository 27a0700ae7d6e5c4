"""What the Plan and a request both need to know of SGLang's sampling parameters."""

from typing import Any


def is_truncated(sampling: dict[str, Any]) -> bool:
    """Whether it draws among some of the tokens. Greedy sampling is left out: it would have no gradient."""
    top_p, top_k = sampling.get("top_p") or 1, sampling.get("top_k") or -1
    return (top_p < 1 or top_k > 1) and top_k != 1 and sampling.get("temperature") != 0
