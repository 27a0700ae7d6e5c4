"""Finds which tokens of a rendered conversation the assistant wrote, from the chat template alone.

Rendering ever longer prefixes would not do: some templates rewrite a turn once a later one follows it.
So the whole conversation is rendered with one turn swapped for a marker; what differs is that turn.
"""

from os.path import commonprefix
from typing import Any

MARKER = "slimerl7c1e9turn"


def supervised_tokens(
    tokenizer: Any,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]] | None = None,
    **template_kwargs: Any,
) -> tuple[list[int], list[int]]:
    """The template's ids, and a mask that is 1 on each assistant turn and on the token that ends it."""

    def render(turns: list[dict[str, Any]], opened: bool = False) -> str:
        settings = template_kwargs | {"tokenize": False, "add_generation_prompt": opened}
        return tokenizer.apply_chat_template(turns, **{"tools": tools or None} | settings)

    text = render(messages)
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    header = ""
    if turns and turns[0]:
        opened = render(messages[: turns[0]], opened=True)
        header = opened[_agreement(opened, render(messages[: turns[0]])) :]

    added = list(tokenizer.get_added_vocab())
    trained, end = bytearray(len(text)), 0
    for i in turns:
        marked = render([*messages[:i], {"role": "assistant", "content": MARKER}, *messages[i + 1 :]])
        start, end = _span(text, marked, header, added, end)
        if messages[i].get("step_loss_mask") != 0:
            trained[start:end] = b"\1" * (end - start)

    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    # Some tokenizers give a token of spaces an empty range.
    mask = [int(1 in trained[first : max(last, first + 1)]) for first, last in encoded["offset_mapping"]]
    return list(encoded["input_ids"]), mask


def _span(text: str, marked: str, header: str, added: list[str], floor: int) -> tuple[int, int]:
    """Where in `text` the turn is that `marked` has the marker for. The turn before it ends at `floor`."""
    before, found, after = marked.partition(MARKER)
    closer = max((token for token in added if after.lstrip().startswith(token)), key=len, default="")
    rest = after.lstrip().removeprefix(closer) if closer else after
    start, end = _agreement(before, text), len(text) - len(rest)
    if not found or not text.endswith(rest) or not floor <= start <= end:
        raise ValueError("the chat template does not keep an assistant turn in one place, so it has no mask")
    # What a template adds after the generation prompt, such as <think>, is the model's to write.
    floor = max(floor, before.rfind(closer)) if closer else floor
    if header and (opening := before.rfind(header, floor)) >= 0:
        start = min(start, opening + len(header))
    return start, end


def _agreement(one: str, other: str) -> int:
    """How many characters the two start with in common."""
    return len(commonprefix([one, other]))  # noqa: RUF071
