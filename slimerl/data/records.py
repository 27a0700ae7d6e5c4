"""Picks a row's prompt, label, metadata and tools by the keys in the options, and checks them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from slimerl.config.options import DataOptions
from slimerl.data.files import parse_json
from slimerl.data.images import PLACEHOLDER, images_of
from slimerl.data.rows import BadRow, MissingKey, lookup
from slimerl.types.labels import label_text

type Messages = list[dict[str, Any]]

# Templates may know more roles than the usual four, but many drop a misspelt one without a word.
ROLE = re.compile(r"(?!(human|gpt|bot)$)[a-z][a-z0-9_-]*")


class Record(NamedTuple):
    prompt: Any  # a string or Messages, unless it is `raw`
    label: Any
    metadata: dict[str, Any] | None
    tools: list[dict[str, Any]] | None
    raw: bool = False  # the prompt is some other value, which only a plug-in can use
    images: Sequence[Any] = ()


def read_record(
    options: DataOptions, supervised: bool, any_value: bool, row: dict[str, Any], padded: bool
) -> Record:
    key, raw = options.input_key, False
    if (prompt := lookup(row, key)) is None:
        raise MissingKey("--input-key", key, row)
    try:
        prompt = _prompt(key, _with_placeholders(prompt) if options.multimodal_keys else prompt, padded)
    except BadRow:
        if not any_value:
            raise
        raw = True

    label = None
    if options.label_key:
        label = lookup(row, options.label_key)
        if label is None or label != label:  # pandas writes a missing number as NaN
            raise MissingKey("--label-key", options.label_key, row)
    if supervised:
        prompt = _conversation(options, prompt, label)

    if (metadata := lookup(row, options.metadata_key)) is not None:
        metadata = _embedded(options.metadata_key, metadata, dict, "an object")
    if (tools := lookup(row, options.tool_key)) is not None:
        tools = _without_nulls(tools) if padded else tools
        tools = _embedded(options.tool_key, tools, list, "a list of tool schemas")
        if tools and not all(isinstance(tool, dict) for tool in tools):
            raise BadRow(f"each tool in {options.tool_key!r} must be an object, but it is {tools!r:.60}")
    images = []
    if options.multimodal_keys and not raw:
        texts = [prompt] if isinstance(prompt, str) else [each["content"] for each in prompt]
        images = images_of(row, options.multimodal_keys["image"], texts)
    return Record(prompt, label, metadata, tools, raw, images)


def _prompt(key: str, prompt: Any, padded: bool) -> str | Messages:
    if isinstance(prompt, list):
        prompt = [_message(key, each) for each in (_without_nulls(prompt) if padded else prompt)]
    elif not isinstance(prompt, str):
        raise BadRow(f"{key!r} must be a string or a list of messages, but is {prompt!r:.60}")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise BadRow(f"{key!r} is empty")
    return prompt


def _with_placeholders(value: Any) -> Any:
    """A part of a message that only says "an image goes here" becomes the placeholder."""
    if isinstance(value, list):
        return list(map(_with_placeholders, value))
    if isinstance(value, dict) and isinstance(value.get("content"), list):
        return value | {"content": _with_placeholders(value["content"])}
    return {"text": PLACEHOLDER} if _without_nulls(value) == {"type": "image"} else value


def _message(key: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRow(f"each message in {key!r} needs a 'role' and a 'content', but one is {message!r:.80}")
    if not ROLE.fullmatch(role := message["role"]):
        raise BadRow(f"a message in {key!r} has the role {role!r:.40}; write system, user, assistant or tool")
    # A table's export gives each message the keys of all others, and templates test for a key, not its value.
    message = {name: value for name, value in message.items() if value is not None}
    if calls := _embedded("tool_calls", message.get("tool_calls"), list, "a list of calls"):
        if not all(isinstance(call, dict) for call in calls):
            raise BadRow(f"each of the 'tool_calls' in {key!r} must be an object, but they are {calls!r:.60}")
        message["tool_calls"] = calls
    else:
        message.pop("tool_calls", None)
    content = message.get("content")
    if isinstance(content, str):
        return message
    if content is None and message.get("tool_calls"):
        return {"role": role, "content": ""} | message
    if isinstance(content, list) and all(isinstance(p, dict) and type(p.get("text")) is str for p in content):
        return message | {"content": "".join(part["text"] for part in content)}
    raise BadRow(f"the 'content' of each message in {key!r} must be text, but one is {content!r:.80}")


def _conversation(options: DataOptions, prompt: str | Messages, label: Any) -> Messages:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if label is not None and messages[-1]["role"] != "assistant":
        if isinstance(label, dict | list | bytes):
            raise BadRow(f"{options.label_key!r} is the answer to train on and must be text: {label!r:.60}")
        messages = [*messages, {"role": "assistant", "content": label_text(label)}]
    if messages[0]["role"] == "assistant":
        raise BadRow(f"{options.input_key!r} starts with an assistant turn, which has nothing to answer")
    if not any(each["role"] == "assistant" and each.get("step_loss_mask") != 0 for each in messages):
        raise BadRow(f"{options.input_key!r} has no assistant turn to train on; --label-key can supply one")
    return messages


def _embedded(key: str, value: Any, kind: type, expected: str) -> Any:
    """Columns of uneven objects are often stored as JSON text."""
    if isinstance(value, str):
        try:
            value = parse_json(value) if value.strip() else None
        except ValueError as error:
            raise BadRow(f"{key!r} must be {expected}, or that as JSON text, but is {error}") from None
    if value is not None and not isinstance(value, kind):
        raise BadRow(f"{key!r} must be {expected}, but is {value!r:.60}")
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
