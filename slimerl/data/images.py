"""Reads a row's images, gives them the size at which the model sees them, and makes room for their tokens."""

import asyncio
import base64
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import PIL.Image

from slimerl.config.model_parts import Vision
from slimerl.config.options import DataOptions
from slimerl.data.image_files import ENCODED, REMOTE, decode, download
from slimerl.data.rows import BadRow, embedded, lookup
from slimerl.system.concurrency import in_thread, side_loop, together
from slimerl.types.errors import UsageError
from slimerl.types.images import Image
from slimerl.types.sample import Sample

PLACEHOLDER = "<image>"
USUAL_COLUMNS = ("images", "image", "img", "image_url", "image_path", "image_1", "decoded_image")
OTHER_MEDIA = {"videos": "<video>", "video": "<video>", "audios": "<audio>"}  # placeholders, by column
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
READ_AT_ONCE = 32
DECODED_AT_ONCE = 4  # each may take a gigabyte


def image_key(options: DataOptions) -> str | None:
    """Return the column that --multimodal-keys names for images, if any."""
    keys = options.multimodal_keys
    if keys.keys() - {"image"} or not isinstance(keys.get("image", ""), str):
        raise UsageError(f'--multimodal-keys takes only images, as in {{"image": "COLUMN"}}, but is {keys}')
    return keys.get("image")


def images_of(row: dict[str, Any], key: str, texts: list[str]) -> list[Any]:
    """Check the row's images, and return them unopened. They are opened when the row is drawn."""
    given = lookup(row, key)
    if isinstance(given, str) and given.startswith("[") and given.endswith("]"):
        given = embedded(key, given, list, "a list of images")
    items = _as_list(given)
    marks = sum(text.count(PLACEHOLDER) for text in texts)
    if marks != len(items):
        raise BadRow(f"the prompt has {marks} {PLACEHOLDER}, but {key!r} holds {len(items)} image(s)")
    for source in map(source_of, items):
        if not isinstance(source, str | bytes | PIL.Image.Image):
            raise BadRow(f"an image in {key!r} must be a path, a URL, base64 or bytes, but is {source!r:.60}")
        if isinstance(source, str) and not source.startswith(ENCODED + REMOTE) and not os.path.isfile(source):
            raise BadRow(f"the image {source:.200} does not exist; a path is from the working folder")
    return items


def refuse_unread_images(row: dict[str, Any], texts: list[str], read_columns: Sequence[str]) -> None:
    """Refuse a row that has images, in a set that reads none: the model would be trained blind.

    A column's name alone proves nothing, since `image` often names a container image. Nor does an <image> in
    the text alone.
    """
    has_placeholder = any(PLACEHOLDER in text for text in texts)
    for column, value in row.items():
        usual = column in USUAL_COLUMNS
        if column in read_columns or not (usual or has_placeholder):
            continue
        if not value:
            continue
        if (usual and has_placeholder) or any(map(_looks_like_an_image, _as_list(value))):
            raise BadRow(
                f"the model would not see the images in {column!r}. Give --multimodal-keys "
                f"""'{{"image": "{column}"}}', or --multimodal-keys '{{}}' to use the text alone"""
            )


def refuse_other_media(row: dict[str, Any], texts: list[str]) -> None:
    """Refuse a row whose prompt points to a video or a sound, which no run reads."""
    for column, placeholder in OTHER_MEDIA.items():
        if row.get(column) and any(placeholder in text for text in texts):
            raise BadRow(
                f"the model would not get the {placeholder} in {column!r}, since only images are read. "
                "Leave out such rows, or give --multimodal-keys '{}' to use the text alone"
            )


def source_of(item: Any) -> Any:
    """Return the path, URL, base64 or bytes that an item of the images' column holds."""
    if isinstance(item, dict):
        for key in ("image", "bytes", "path", "image_url", "url"):
            if item.get(key) is not None:
                return source_of(item[key])
    return item.removeprefix("file://") if isinstance(item, str) else item


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _looks_like_an_image(item: Any) -> bool:
    source = source_of(item)
    if isinstance(source, str):
        return source.startswith(ENCODED) or source.partition("?")[0].lower().endswith(SUFFIXES)
    return isinstance(source, bytes | PIL.Image.Image)


@dataclass(frozen=True)
class Picture:
    """An image at its final size, before it has a place in a sample."""

    png: str  # in base64
    rows: int  # rows and columns count the image's tokens
    columns: int


@dataclass(frozen=True)
class _Sizing:
    """How the model's processor sizes an image."""

    side: int  # the side of the square of pixels that one token stands for
    min_pixels: int
    max_pixels: int
    resize: Callable[..., tuple[int, int]]


class ImageReader:
    """Reads the images of rows, and puts them into samples as the model's processor would."""

    def __init__(self, vision: Vision, folder: Path, tokenizer: Any) -> None:
        self._vision = vision
        self._folder = folder
        self._tokenizer = tokenizer
        self._reading = asyncio.Semaphore(READ_AT_ONCE)
        self._decoding = asyncio.Semaphore(DECODED_AT_ONCE)

    def marked(self, prompt: Any) -> Any:
        """Replace each placeholder by the model's own tokens, as its chat template writes an image."""
        if not isinstance(prompt, str):
            return [message | {"content": self.marked(message["content"])} for message in prompt]
        ids = [self._vision.start_token, self._vision.image_token, self._vision.end_token]
        tokens = self._tokenizer.convert_ids_to_tokens(ids)
        return prompt.replace(PLACEHOLDER, "".join(map(str, tokens)))

    def start_reading(self, items: Sequence[Any]) -> Future[list[Picture]]:
        """Download, decode and resize a row's images on other threads."""
        sizing = self._sizing
        work = together(self._read(item, sizing) for item in items)
        return asyncio.run_coroutine_threadsafe(work, side_loop("images"))

    def add_to(self, sample: Sample, pictures: list[Picture]) -> None:
        """Give the sample its pictures, and repeat each picture's image token once for each feature."""
        token = self._vision.image_token
        places = [place for place, token_id in enumerate(sample.tokens) if token_id == token]
        if len(places) != len(pictures):
            raise ValueError(
                f"its text has the model's image token {len(places)} times for {len(pictures)} image(s)"
            )
        sample.images = []
        added = 0
        for place, picture in zip(places, pictures, strict=True):
            start = place + added
            extra_tokens = picture.rows * picture.columns - 1
            sample.images.append(
                Image(png=picture.png, start=start, rows=picture.rows, columns=picture.columns)
            )
            in_response = start - len(sample.prompt_tokens)
            if sample.loss_mask and in_response >= 0:
                sample.loss_mask[in_response : in_response + 1] = [0] * (extra_tokens + 1)
                sample.response_length += extra_tokens
            sample.tokens[start:start] = [token] * extra_tokens
            added += extra_tokens

    @cached_property
    def _sizing(self) -> _Sizing:
        from transformers import AutoImageProcessor  # slow to import
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        processor = AutoImageProcessor.from_pretrained(self._folder, trust_remote_code=False)
        return _Sizing(
            side=processor.patch_size * processor.merge_size,
            min_pixels=processor.size["shortest_edge"],
            max_pixels=processor.size["longest_edge"],
            resize=smart_resize,
        )

    async def _read(self, item: Any, sizing: _Sizing) -> Picture:
        source = source_of(item)
        limits = item if isinstance(item, dict) else {}
        async with self._reading:
            if isinstance(source, str) and source.startswith(REMOTE):
                source = await download(source)
            async with self._decoding:
                return await in_thread(_picture, source, limits, sizing)


def _picture(source: Any, limits: dict[str, Any], sizing: _Sizing) -> Picture:
    """Return the image as a PNG of its final size.

    Given the original file, a GPU engine would decode and resize it in its own way.
    """
    pixels = decode(source)
    # A row may narrow the processor's limits, but not widen them.
    most = _clamp(limits.get("max_pixels") or sizing.max_pixels, sizing.min_pixels, sizing.max_pixels)
    least = _clamp(limits.get("min_pixels") or sizing.min_pixels, sizing.min_pixels, most)
    height, width = sizing.resize(pixels.height, pixels.width, sizing.side, least, most)
    # The engine applies the processor's own limits again.
    height, width = sizing.resize(height, width, sizing.side, sizing.min_pixels, sizing.max_pixels)
    file = io.BytesIO()
    pixels.resize((width, height), PIL.Image.Resampling.BICUBIC).save(file, "PNG", compress_level=1)
    return Picture(
        png=base64.b64encode(file.getvalue()).decode(),
        rows=height // sizing.side,
        columns=width // sizing.side,
    )


def _clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))
