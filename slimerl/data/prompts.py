"""Holds the rows of a set. Every row is checked at the start, and becomes a sample only when it is drawn."""

import json
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from slimerl.config.options import DataOptions, flag
from slimerl.data.fingerprints import Fingerprints
from slimerl.data.images import ImageReader, Picture
from slimerl.data.records import Record, RecordReader
from slimerl.data.rendering import RowRenderer, may_render_itself, shape_of
from slimerl.data.rows import BadRow, Rows, parts_of_files, parts_of_objects
from slimerl.system.concurrency import in_thread
from slimerl.types.environment import PromptForm
from slimerl.types.errors import UsageError
from slimerl.types.sample import Sample

# The usual names of a column of labels. verl keeps its label under `reward_model`.
LABEL_COLUMNS = ("label", "answer", "ground_truth", "target", "solution", "reward_model")


class _Kind(NamedTuple):
    """A kind of row. Rows of one kind take the same branches of a template, so only one is tried."""

    has_metadata: bool
    has_tool_list: bool  # the list may be empty
    has_tools: bool
    has_images: bool
    shape: Hashable


class Prompts:
    """Holds the rows of one set, and makes a sample of any of them.

    The rows are those of `options.prompt_data`, unless `rows` gives a list or a Dataset. `check_record` may
    refuse one by raising BadRow. With `supervised`, a row is a conversation, and `max_prompt_len` bounds the
    whole of it. With no tokenizer, which a dry run may lack, the rows are checked but cannot be drawn.
    """

    def __init__(
        self,
        options: DataOptions,
        tokenizer: Any,
        max_prompt_len: int,
        supervised: bool = False,
        *,
        form: PromptForm = PromptForm.RENDERED,
        evaluation: bool = False,
        images: ImageReader | None = None,
        rows: Any = None,
        rows_name: str = "rows",
        check_record: Callable[[Record], None] | None = None,
    ) -> None:
        if rows is None and not options.prompt_data:
            raise UsageError("--prompt-data is required")
        self.origin = " ".join(options.prompt_data) if rows is None else rows_name  # for messages
        self.max_prompt_len = max_prompt_len
        self.has_images = False
        # The rm_types in the rows' metadata, with None for a row that has none.
        self.rm_types: set[str | None] = set()
        self.end_token: int | None = None  # the token that ends a supervised answer
        self.fingerprints = Fingerprints()
        self.too_long: set[int] = set()  # the rows found too long so far
        self._options = options
        self._tokenizer = tokenizer
        self._images = images
        self._supervised = supervised
        self._as_written = form is PromptForm.AS_WRITTEN
        self._pictures: dict[int, Future[list[Picture]]] = {}  # by row, for the rows that will be drawn next

        any_value = not supervised and (self._as_written or may_render_itself(form, options))
        reader = RecordReader(options, supervised, any_value)
        if rows is None:
            parts = parts_of_files(options.prompt_data, reader.keys, evaluation)
        else:
            parts = parts_of_objects(rows, rows_name, reader.keys)
        self._rows = Rows(parts, reader)
        self._renderer = RowRenderer(
            options, tokenizer, supervised=supervised, form=form, where=self._rows.where
        )
        self._check(check_record)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def dropped(self) -> int:
        """The number of rows that were found too long so far."""
        return len(self.too_long)

    @property
    def untrained_thoughts(self) -> int:
        """The number of supervised turns so far whose reasoning the template leaves out."""
        return self._renderer.untrained_thoughts

    def likely_label_column(self) -> str | None:
        """Return a column of the first row that is named as labels usually are, if it has one."""
        keys = self._rows.keys_of(0)
        return next(
            (name for name in LABEL_COLUMNS if name in keys and name != self._options.input_key), None
        )

    def record(self, row: int) -> Record:
        """Return a row as it is written, before any template."""
        return self._rows[row]

    def sample(self, row: int) -> Sample | None:
        """Return a new sample, or None if the row is too long. Blocks until the row's images are read."""
        if row in self.too_long:
            return None
        sample = self.build(row)
        if self.length_of(sample) > self.max_prompt_len:
            self.too_long.add(row)
            return None
        return sample

    def read_ahead(self, rows: Sequence[int]) -> None:
        """Start to read the images of these rows, all at once, and forget the images of other rows."""
        if self._images and self.has_images:
            started = self._pictures
            self._pictures = {
                row: started.get(row) or self._images.start_reading(self._rows[row].images)
                for row in dict.fromkeys(rows)
            }

    async def wait_for_images(self, rows: Sequence[int]) -> None:
        """Wait until `sample` would not block on these rows. Only `sample` raises an image's error."""
        if not self._pictures.keys() >= set(rows):
            self.read_ahead(rows)
        pictures = self._pictures
        unread = [pictures[row] for row in rows if row in pictures and not pictures[row].done()]
        if unread:
            await in_thread(wait, unread)

    def length_of(self, sample: Sample) -> int:
        """Return the number of tokens in a prompt.

        An agent may never send its whole prompt, so an agent's prompt is measured only if the user sets a
        limit.
        """
        if not (self._as_written and self._options.rollout_max_prompt_len):
            return len(sample.tokens)
        text = sample.prompt if isinstance(sample.prompt, str) else json.dumps(sample.prompt, default=str)
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def _check(self, check_record: Callable[[Record], None] | None) -> None:
        """Read every row, and render one of each kind."""
        kinds: dict[_Kind, int] = {}  # the first row of each kind
        for row, record in enumerate(self._rows):
            try:
                if check_record:
                    check_record(record)
            except BadRow as error:
                raise UsageError(f"{self._rows.where(row)}: {error}") from None
            self.fingerprints.add(record)
            rm_type = (record.metadata or {}).get("rm_type")
            self.rm_types.add(str(rm_type) if rm_type else None)
            kind = _Kind(
                has_metadata=record.metadata is not None,
                has_tool_list=record.tools is not None,
                has_tools=bool(record.tools),
                has_images=bool(record.images),
                shape=shape_of(record),
            )
            kinds.setdefault(kind, row)
        self.has_images = any(kind.has_images for kind in kinds)
        if not any(kind.has_metadata for kind in kinds):
            self._refuse_if_named("metadata_key")
        if self._options.tool_key and not any(kind.has_tool_list for kind in kinds):
            self._refuse_if_named("tool_key")
        if self._tokenizer is None or self._as_written:
            return
        if self.has_images and not self._images:
            raise UsageError(
                "only the run's own data source reads the images of --multimodal-keys, "
                "so the model would not see these"
            )
        for row in kinds.values():  # so that a template that cannot render a kind of row fails now
            self.build(row)
            if self._supervised and self.end_token is None:
                self.end_token = self._renderer.end_of_an_answer(self._rows[row], row)
        self._renderer.check_template_settings()

    def _refuse_if_named(self, option: str) -> None:
        """Refuse the option's key, which no row has, unless the key is the option's default."""
        key = getattr(self._options, option)
        if option in self._options.model_fields_set and key != DataOptions.model_fields[option].default:
            raise UsageError(f"no row of {self.origin} has a value for {flag(option)} {key!r}")

    def build(self, row: int) -> Sample:
        """Return a new sample of a row, however long it is."""
        record = self._rows[row]
        if not (record.images and self._images):
            return self._renderer.render(record, row)
        sample = self._renderer.render(record._replace(prompt=self._images.marked(record.prompt)), row)
        try:
            pictures = self._pictures.get(row) or self._images.start_reading(record.images)
            self._images.add_to(sample, pictures.result())
        except Exception as error:  # each format's decoder has errors of its own
            raise UsageError(f"{self._rows.where(row)}: cannot use its image: {error}") from error
        return sample


def overlap(train: Prompts, other: Prompts) -> int:
    """Count the prompts of `other` that occur in `train`. System messages and outer spaces do not count."""
    return other.fingerprints.count_questions_in(train.fingerprints)
