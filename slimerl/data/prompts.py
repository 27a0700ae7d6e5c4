"""The prompts of a run. Every row is checked at the start, and tokenized only when it is drawn."""

import copy
import hashlib
import json
import zlib
from array import array
from collections.abc import Hashable
from functools import partial
from typing import Any

from slimerl.config.options import DataOptions, flag
from slimerl.data.conversation import completion_tokens, masked_tokens
from slimerl.data.images import ImageReader, image_key
from slimerl.data.records import Record, read_record
from slimerl.data.rows import Rows
from slimerl.data.templates import Fitted, Template, fit, has_thought
from slimerl.data.tokenizer import encode_prompt
from slimerl.types.errors import UsageError, log
from slimerl.types.sample import Sample, Status


class PromptSet:
    """With `supervised`, a row is a conversation, and `max_prompt_len` bounds the whole of it.

    With `for_plugin`, a plug-in generates, so a prompt may be any value. With no tokenizer, which a dry run
    may lack, the rows are checked but cannot be drawn. With `for_agent`, a prompt stays as it is written.
    """

    def __init__(
        self,
        options: DataOptions,
        tokenizer: Any,
        max_prompt_len: int,
        supervised: bool = False,
        for_plugin: bool = False,
        evaluation: bool = False,
        for_agent: bool = False,
        images: ImageReader | None = None,
    ) -> None:
        if not options.prompt_data:
            raise UsageError("--prompt-data is required")
        self.max_prompt_len, self.has_labels = max_prompt_len, bool(options.label_key)
        self.rm_types: set[str | None] = set()  # that the rows' metadata name; None for a row that names none
        self.end_token: int | None = None  # that ends a supervised answer
        self._options, self._tokenizer, self._images = options, tokenizer, images
        self._supervised, self._for_plugin, self._for_agent = supervised, for_plugin, for_agent
        keys = [
            options.input_key,
            options.label_key,
            options.metadata_key,
            options.tool_key,
            image_key(options),
        ]
        any_value = for_agent or (for_plugin and not options.apply_chat_template)
        convert = partial(read_record, options, supervised, any_value)
        self._rows = Rows(options.prompt_data, [key for key in keys if key], convert, evaluation)
        self._too_long: set[int] = set()
        self._dropped_thoughts: dict[int, int] = {}  # by row
        self._warned = False
        self._questions, self._checksums = array("q"), array("I")
        self._check()

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def dropped(self) -> int:
        """Rows found too long so far."""
        return len(self._too_long)

    @property
    def untrained_thoughts(self) -> int:
        """Turns of the supervised rows so far whose reasoning the template leaves out."""
        return sum(self._dropped_thoughts.values())

    def digest(self, rows: int) -> str:
        """Identifies the prompts of that many first rows, in their order, whatever the files' format."""
        return hashlib.sha256(self._checksums[:rows]).hexdigest()

    def sample(self, row: int) -> Sample | None:
        """A new sample, or None if the row is too long."""
        if row not in self._too_long:
            sample = self._build(row)
            if self._length(sample) <= self.max_prompt_len:
                return sample
            self._too_long.add(row)
        return None

    def _length(self, sample: Sample) -> int:
        """An agent may never send its prompt whole, so that is measured only if the user sets a limit."""
        if not (self._for_agent and self._options.rollout_max_prompt_len):
            return len(sample.tokens)
        text = sample.prompt if isinstance(sample.prompt, str) else json.dumps(sample.prompt, default=str)
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def _check(self) -> None:
        kinds: dict[tuple[bool, bool, Hashable, bool], int] = {}  # the first row of each kind
        for row, record in enumerate(self._rows):
            question, whole = _texts(record)
            self._questions.append(hash((question.strip(), *map(repr, record.images))))
            self._checksums.append(zlib.crc32(whole.encode(errors="replace")))
            rm_type = (record.metadata or {}).get("rm_type")
            self.rm_types.add(str(rm_type) if rm_type else None)
            kind = record.metadata is not None, record.tools is not None, _shape(record), bool(record.images)
            kinds.setdefault(kind, row)
        for place, option in enumerate(("metadata_key", "tool_key")):
            key = getattr(self._options, option)
            named = (
                option in self._options.model_fields_set and key != DataOptions.model_fields[option].default
            )
            if named and not any(each[place] for each in kinds):
                files = ", ".join(self._options.prompt_data)
                raise UsageError(f"no row of {files} has a value for {flag(option)} {key!r}")
        if self._tokenizer is None or self._for_agent:
            return
        for row in kinds.values():  # a template that cannot render them fails now
            sample = self._build(row)
            if sample.loss_mask:
                last = len(sample.tokens) - 1 - sample.loss_mask[::-1].index(1)
                if self.end_token is None and sample.tokens[last] in self._tokenizer.added_tokens_decoder:
                    self.end_token = sample.tokens[last]
        rendered = [
            tools
            for _, tools, shape, _ in kinds
            if shape != "raw" and (self._options.apply_chat_template or shape != "text")
        ]
        settings = self._options.apply_chat_template_kwargs
        template = str(settings.get("chat_template") or self._tokenizer.chat_template)
        if any(rendered) and "tool" not in template:
            log.warning("The rows have tools, but the chat template does not show them.")
        for key in settings.keys() - {"chat_template", "continue_final_message"}:
            if key not in template:
                log.warning(f"--apply-chat-template-kwargs has {key!r}, which the chat template never reads")

    def _build(self, row: int) -> Sample:
        record = self._rows[row]
        if not (record.images and self._images):
            return self._of_text(record, row)
        sample = self._of_text(record._replace(prompt=self._images.marked(record.prompt)), row)
        try:
            self._images.add_to(sample, list(record.images))
        except Exception as error:  # each format's decoder has errors of its own
            raise UsageError(f"{self._rows.where(row)}: cannot use its image: {error}") from error
        return sample

    def _of_text(self, record: Record, row: int) -> Sample:
        options, tokenizer = self._options, self._tokenizer
        sample = Sample(
            prompt=record.prompt,
            label=record.label,
            metadata=(record.metadata or {}) | ({"tools": record.tools} if record.tools else {}),
            apply_chat_template_kwargs=copy.deepcopy(options.apply_chat_template_kwargs),
        )
        if record.raw or self._for_agent:
            return sample
        if isinstance(record.prompt, str) and not options.apply_chat_template:
            sample.tokens = encode_prompt(tokenizer, record.prompt, templated=False)
            return sample
        has_template = tokenizer.chat_template or "chat_template" in options.apply_chat_template_kwargs
        try:
            if (
                self._supervised
                and not has_template
                and [m["role"] for m in record.prompt] == ["user", "assistant"]
            ):
                _supervise(
                    sample, tokenizer, *completion_tokens(tokenizer, *(m["content"] for m in record.prompt))
                )
            elif has_template:
                self._render(sample, record, row)
            else:
                raise ValueError(
                    "the tokenizer has none; give one with --chat-template, "
                    "or use string prompts and no --apply-chat-template"
                )
        except Exception as error:  # a template is a program, and may raise anything
            what = f"the chat template cannot render {options.input_key!r}"
            raise UsageError(f"{self._rows.where(row)}: {what}: {error}") from error
        return sample

    def _render(self, sample: Sample, record: Record, row: int) -> None:
        tokenizer, prompt = self._tokenizer, record.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        settings = {"tools": record.tools or None, "add_generation_prompt": True}
        settings |= self._options.apply_chat_template_kwargs
        template = Template(
            tokenizer, settings | ({"add_generation_prompt": False} if self._supervised else {})
        )
        fitted = fit(template, messages)
        self._account(fitted, row)
        if self._supervised:
            _supervise(sample, tokenizer, *masked_tokens(template, fitted.messages))
        else:
            text = template(fitted.messages)
            sample.prompt = text if self._options.apply_chat_template else messages  # as plug-ins expect
            sample.tokens = encode_prompt(tokenizer, text, templated=True)

    def _account(self, fitted: Fitted, row: int) -> None:
        if fitted.lost:
            problem = f"it drops {' and '.join(fitted.lost[:3])}; put that where the template shows it"
            if not self._for_plugin or self._options.apply_chat_template:
                raise ValueError(problem)
            if not self._warned:  # the plug-in gets the messages, and may render them in its own way
                log.warning(f"{self._rows.where(row)}: the chat template does not show all of it: {problem}")
            self._warned = True
        if self._supervised and fitted.dropped_thoughts:
            if not self._dropped_thoughts:
                log.warning(
                    f"{self._rows.where(row)}: the chat template leaves out the reasoning of earlier turns, "
                    "so it is not trained; rollout/untrained_thoughts counts them. To train it, give each "
                    "turn a row that ends there"
                )
            self._dropped_thoughts[row] = fitted.dropped_thoughts


def overlap(train: PromptSet, other: PromptSet) -> int:
    """How many prompts of `other` occur in `train`. System messages and outer spaces do not count."""
    shared = set(other._questions).intersection(train._questions)
    return sum(each in shared for each in other._questions)


def _supervise(sample: Sample, tokenizer: Any, tokens: list[int], mask: list[int]) -> None:
    if 1 not in mask[1:]:
        raise ValueError("it gives no assistant token to train on")
    start = mask.index(1, 1)  # nothing predicts the first token
    sample.prompt, sample.response = tokenizer.decode(tokens[:start]), tokenizer.decode(tokens[start:])
    sample.tokens, sample.loss_mask, sample.response_length = tokens, mask[start:], len(mask) - start
    sample.status, sample.reward = Status.COMPLETED, 0.0


def _texts(record: Record) -> tuple[str, str]:
    """What the user asks, and all that the prompt says."""
    if record.raw or isinstance(record.prompt, str):
        return str(record.prompt), str(record.prompt)
    whole = "\0".join([each["content"] for each in record.prompt])
    return "\0".join(
        [each["content"].strip() for each in record.prompt if each["role"] == "user"]
    ) or whole, whole


def _shape(record: Record) -> Hashable:
    """Rows of one shape meet the same branches of a template."""
    if record.raw or isinstance(record.prompt, str):
        return "raw" if record.raw else "text"
    turns = [(m["role"], bool(m["content"]), "tool_calls" in m, has_thought(m)) for m in record.prompt]
    return turns[0], turns[-1], frozenset(turns[1:-1])
