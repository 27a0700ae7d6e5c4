"""Renders an agent's conversation with the model's chat template, as a server would."""

import contextlib
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

from pydantic_core import from_json

from slimerl.data.templates import END_OF_THOUGHT, MARKER, MESSAGE_FORMS, THOUGHT_KEYS, Form, Template, fit
from slimerl.types.chat import Message, ToolCall
from slimerl.types.engine import Json
from slimerl.types.errors import UsageError

QUESTION = {"role": "user", "content": "?"}
MARKED_TOOL = {
    "type": "function",
    "function": {"name": MARKER, "description": "?", "parameters": {"type": "object", "properties": {}}},
}
GIVE_A_TEMPLATE = "give one with --chat-template"
REMEMBERED_SHAPES = 4096
RECENT_TEXTS = 16  # a group's episodes all begin with the same one


class TemplateFormat:
    """`settings` are for apply_chat_template. The template's habits are found by rendering markers."""

    def __init__(self, tokenizer: Any, settings: Json, end_tokens: frozenset[int]) -> None:
        if not (tokenizer.chat_template or "chat_template" in settings):
            raise UsageError(f"an agent needs a chat template, and the tokenizer has none; {GIVE_A_TEMPLATE}")
        self._tokenizer, self._settings, self.end_tokens = tokenizer, settings, end_tokens
        self._encoded = lru_cache(RECENT_TEXTS)(partial(tokenizer.encode, add_special_tokens=False))
        self._forms: dict[Hashable, tuple[Form, ...]] = {}
        self._shows_tools = MARKER in self._probe(tools=[MARKED_TOOL])
        self._thought_key = next((key for key in THOUGHT_KEYS if MARKER in self._probe({key: MARKER})), "")
        added = tokenizer.get_added_vocab()
        after = self._probe({"content": MARKER}).partition(MARKER)[2].lstrip()
        self.turn_ends = {text: i for text, i in added.items() if i in end_tokens or after.startswith(text)}

    def render(self, messages: Sequence[Message], tools: list[Json]) -> str:
        """Up to where the model goes on. Raises a ValueError if the model would not see all of it."""
        if tools and not self._shows_tools:
            raise ValueError(
                f"the chat template ignores tools, so the model would not see them; {GIVE_A_TEMPLATE}"
            )
        settings = self._settings | {"tools": tools or None, "add_generation_prompt": True}
        template, shown = Template(self._tokenizer, settings), list(map(self._shown, messages))
        try:
            for form in self._fitting_forms(template, messages):
                shown = form(shown)
            return template(shown)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template cannot render the messages: {error}") from None

    def encode(self, text: str, continues: bool) -> list[int]:
        """Some tokenizers put a space before a text, but not after a special token."""
        lead = next(iter(self.turn_ends), "") if continues else ""
        return self._encoded(lead + text)[bool(lead) :]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens)

    def _probe(self, answer: Json | None = None, tools: list[Json] | None = None) -> str:
        messages = [QUESTION, {"role": "assistant", "content": "!"} | answer] if answer else [QUESTION]
        with contextlib.suppress(Exception):
            return Template(self._tokenizer, self._settings)(
                messages, tools=tools, add_generation_prompt=not answer
            )
        return ""

    def _fitting_forms(self, template: Template, messages: Sequence[Message]) -> tuple[Form, ...]:
        """Conversations of one shape meet the same branches of a template, so each shape is tried once."""
        turns = [(each.role, bool(each.content), min(len(each.tool_calls), 2)) for each in messages]
        shape = turns[0], turns[-1], frozenset(turns[1:-1]), bool(template.settings["tools"])
        if shape not in self._forms:
            # Reasoning is the template's to drop.
            bare = [Message(m.role, _answer(m), "", m.tool_calls, m.tool_call_id, m.name) for m in messages]
            fitted = fit(template, list(map(self._shown, bare)), MESSAGE_FORMS)
            if fitted.lost:
                raise ValueError(f"it drops {fitted.lost[0]}")
            if len(self._forms) >= REMEMBERED_SHAPES:
                self._forms.clear()
            self._forms[shape] = fitted.forms
        return self._forms[shape]

    def _shown(self, message: Message) -> Json:
        shown: Json = {"role": message.role, "content": message.content}
        if not self._thought_key:
            shown["content"] = message.written_reasoning + message.content
        elif message.reasoning:
            shown[self._thought_key] = message.reasoning
        if message.tool_calls:
            shown["tool_calls"] = list(map(_shown_call, message.tool_calls))
        if message.tool_call_id:
            shown["tool_call_id"] = message.tool_call_id
        if message.name:
            shown["name"] = message.name
        return shown


def _answer(message: Message) -> str:
    return message.content.rpartition(END_OF_THOUGHT)[2] if message.role == "assistant" else message.content


def _shown_call(call: ToolCall) -> Json:
    arguments = call.arguments
    with contextlib.suppress(ValueError):
        arguments = from_json(arguments or "{}")
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
