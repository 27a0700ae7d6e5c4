"""The prompts of a run. Every row is checked at the start, and tokenized only when it is drawn."""

import copy
import logging
from array import array
from functools import partial
from typing import Any

from slimerl.config.options import DataOptions, flag
from slimerl.data.conversation import supervised_tokens
from slimerl.data.records import Messages, Record, read_record
from slimerl.data.rows import Rows
from slimerl.data.sample import Sample, Status
from slimerl.data.tokenizer import encode_prompt
from slimerl.errors import UsageError


class PromptSet:
    """With `supervised`, a row is a conversation, and `max_prompt_len` bounds the whole of it."""

    def __init__(
        self, options: DataOptions, tokenizer: Any, max_prompt_len: int, supervised: bool = False
    ) -> None:
        if not options.prompt_data:
            raise UsageError("--prompt-data is required")
        self.max_prompt_len = max_prompt_len
        self._options, self._tokenizer, self._supervised = options, tokenizer, supervised
        keys = [options.input_key, options.label_key, options.metadata_key, options.tool_key]
        convert = partial(read_record, options, supervised)
        self._rows = Rows(options.prompt_data, [key for key in keys if key], convert)
        self._too_long: set[int] = set()
        self._fingerprints = array("q")
        self._check()

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def dropped(self) -> int:
        """Rows found too long so far."""
        return len(self._too_long)

    def sample(self, row: int) -> Sample | None:
        """A new sample, or None if the row is too long."""
        if row not in self._too_long:
            sample = self._build(row)
            if len(sample.tokens) <= self.max_prompt_len:
                return sample
            self._too_long.add(row)
        return None

    def _check(self) -> None:
        kinds: dict[tuple[bool, bool, bool], int] = {}  # the first row of each kind
        for row, (prompt, _, metadata, tools) in enumerate(self._rows):
            self._fingerprints.append(_fingerprint(prompt))
            kinds.setdefault((metadata is not None, tools is not None, isinstance(prompt, str)), row)
        for place, option in enumerate(("metadata_key", "tool_key")):
            key = getattr(self._options, option)
            named = (
                option in self._options.model_fields_set and key != DataOptions.model_fields[option].default
            )
            if named and not any(kind[place] for kind in kinds):
                files = ", ".join(self._options.prompt_data)
                raise UsageError(f"no row of {files} has a value for {flag(option)} {key!r}")
        for row in kinds.values():  # a template that cannot render them fails now
            self._build(row)
        rendered = any(tools and (self._options.apply_chat_template or not text) for _, tools, text in kinds)
        template = (
            self._options.apply_chat_template_kwargs.get("chat_template") or self._tokenizer.chat_template
        )
        if rendered and "tool" not in str(template):
            logging.getLogger("slimerl").warning(
                "The rows have tools, but the chat template does not show them."
            )

    def _build(self, row: int) -> Sample:
        record = self._rows[row]
        sample = Sample(
            label=record.label,
            metadata=(record.metadata or {}) | ({"tools": record.tools} if record.tools else {}),
            apply_chat_template_kwargs=copy.deepcopy(self._options.apply_chat_template_kwargs),
        )
        if isinstance(record.prompt, str) and not self._options.apply_chat_template:
            sample.prompt = record.prompt
            sample.tokens = encode_prompt(self._tokenizer, record.prompt, templated=False)
            return sample
        try:
            self._render(sample, record)
        except Exception as error:  # a template is a program, and may raise anything
            what = f"the chat template cannot render {self._options.input_key!r}"
            has_one = self._tokenizer.chat_template or "chat_template" in sample.apply_chat_template_kwargs
            cause = error if has_one else "the tokenizer has none; use string prompts with no template"
            raise UsageError(f"{self._rows.where(row)}: {what}: {cause}") from error
        return sample

    def _render(self, sample: Sample, record: Record) -> None:
        tokenizer, prompt = self._tokenizer, record.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        settings = {"tools": record.tools or None} | self._options.apply_chat_template_kwargs
        if not self._supervised:
            settings = {"add_generation_prompt": True} | settings | {"tokenize": False}
            text = tokenizer.apply_chat_template(messages, **settings)
            sample.prompt = text if self._options.apply_chat_template else messages  # as plug-ins expect
            sample.tokens = encode_prompt(tokenizer, text, templated=True)
            return
        sample.tokens, mask = supervised_tokens(tokenizer, messages, **settings)
        if 1 not in mask[1:]:
            raise ValueError("it gives no assistant token to train on")
        start = mask.index(1, 1)  # nothing predicts the first token
        sample.prompt = tokenizer.decode(sample.tokens[:start])
        sample.response = tokenizer.decode(sample.tokens[start:])
        sample.loss_mask, sample.response_length = mask[start:], len(mask) - start
        sample.status, sample.reward = Status.COMPLETED, 0.0


def overlap(train: PromptSet, other: PromptSet) -> int:
    """How many prompts of `other` occur in `train`. System messages and outer spaces do not count."""
    shared = set(other._fingerprints).intersection(train._fingerprints)
    return sum(each in shared for each in other._fingerprints)


def _fingerprint(prompt: str | Messages) -> int:
    if not isinstance(prompt, str):
        prompt = "\0".join(
            [each["content"].strip() for each in prompt if each["role"] == "user"] or [str(prompt)]
        )
    return hash(prompt.strip())
