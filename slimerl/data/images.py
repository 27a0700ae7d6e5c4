"""Reads a row's images, gives them the size at which the model sees them, and makes room for their tokens."""

import base64
import io
import os
import urllib.request
from functools import cached_property
from pathlib import Path
from typing import Any

from slimerl.config.architecture import Vision
from slimerl.config.options import DataOptions
from slimerl.data.rows import BadRow, lookup
from slimerl.types.errors import UsageError
from slimerl.types.images import Image
from slimerl.types.sample import Sample

PLACEHOLDER = "<image>"
MAX_PIXELS, MAX_BYTES, FETCH_SECONDS = 64_000_000, 64 << 20, 30
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
ENCODED = ("data:", "iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD")  # how base64 of those begins
REMOTE = ("http://", "https://")


def image_key(options: DataOptions) -> str | None:
    keys = options.multimodal_keys
    if keys.keys() - {"image"} or not isinstance(keys.get("image", ""), str):
        raise UsageError(f'--multimodal-keys takes only images, as in {{"image": "COLUMN"}}, but is {keys}')
    return keys.get("image")


def images_of(row: dict[str, Any], key: str, texts: list[str]) -> list[Any]:
    """Each as the row gives it. They are opened only when the row is drawn."""
    given = lookup(row, key)
    items = [] if given is None else given if isinstance(given, list) else [given]
    if (marks := sum(text.count(PLACEHOLDER) for text in texts)) != len(items):
        raise BadRow(f"the prompt has {marks} {PLACEHOLDER}, but {key!r} holds {len(items)} image(s)")
    for source in map(_source, items):
        if not (isinstance(source, str | bytes) or hasattr(source, "getbands")):
            raise BadRow(f"an image in {key!r} must be a path, a URL, base64 or bytes, but is {source!r:.60}")
        if isinstance(source, str) and not source.startswith(ENCODED + REMOTE) and not os.path.isfile(source):
            raise BadRow(f"the image {source:.200} does not exist; a path is from the working folder")
    return items


class ImageReader:
    def __init__(self, vision: Vision, folder: Path, tokenizer: Any) -> None:
        self._vision, self._folder, self._tokenizer = vision, folder, tokenizer

    def marked(self, prompt: Any) -> Any:
        """With the model's own tokens for each placeholder, as its chat template writes an image."""
        if not isinstance(prompt, str):
            return [each | {"content": self.marked(each["content"])} for each in prompt]
        ids = [self._vision.start_token, self._vision.image_token, self._vision.end_token]
        return prompt.replace(PLACEHOLDER, "".join(map(str, self._tokenizer.convert_ids_to_tokens(ids))))

    def add_to(self, sample: Sample, items: list[Any]) -> None:
        """The sample has one image token for each, and gets one for each of their features."""
        token, sample.images = self._vision.image_token, []
        places = [place for place, each in enumerate(sample.tokens) if each == token]
        if len(places) != len(items):
            raise ValueError(
                f"its text has the model's image token {len(places)} times for {len(items)} image(s)"
            )
        added = 0
        for place, item in zip(places, items, strict=True):
            sample.images.append(image := self._read(item, place + added))
            start, more = image["start"], image["rows"] * image["columns"] - 1
            if sample.loss_mask and (in_response := start - len(sample.prompt_tokens)) >= 0:
                sample.loss_mask[in_response : in_response + 1] = [0] * (more + 1)
                sample.response_length += more
            sample.tokens[start:start] = [token] * more
            added += more

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor  # slow to import

        return AutoImageProcessor.from_pretrained(self._folder, trust_remote_code=False)

    def _read(self, item: Any, start: int) -> Image:
        """PNG at the final size, since a GPU engine would decode a JPEG and resize it in its own way."""
        import PIL.Image
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        picture, processor = _open(_source(item)), self._processor
        side, least, most = (
            processor.patch_size * processor.merge_size,
            processor.size["shortest_edge"],
            processor.size["longest_edge"],
        )
        own = item if isinstance(item, dict) else {}
        most = max(least, min(own.get("max_pixels") or most, most))
        least = max(least, min(own.get("min_pixels") or least, most))
        height, width = picture.height, picture.width
        for limits in ((least, most), (processor.size["shortest_edge"], processor.size["longest_edge"])):
            height, width = smart_resize(height, width, side, *limits)  # the engine applies the second too
        picture.resize((width, height), PIL.Image.Resampling.BICUBIC).save(
            file := io.BytesIO(), "PNG", compress_level=1
        )
        return Image(
            png=base64.b64encode(file.getvalue()).decode(),
            start=start,
            rows=height // side,
            columns=width // side,
        )


def _source(item: Any) -> Any:
    for key in ("image", "bytes", "path") if isinstance(item, dict) else ():
        if item.get(key) is not None:
            return _source(item[key])
    return item.removeprefix("file://") if isinstance(item, str) else item


def _open(source: Any) -> Any:
    """Upright, and on white where it is transparent."""
    import PIL.Image
    import PIL.ImageOps

    if isinstance(source, str) and source.startswith(REMOTE):
        with urllib.request.urlopen(source, timeout=FETCH_SECONDS) as reply:
            if len(source := reply.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    elif isinstance(source, str) and source.startswith(ENCODED):
        source = base64.b64decode(source.rpartition(",")[2])
    if isinstance(source, str | bytes):
        source = PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)
    if source.width * source.height > MAX_PIXELS:
        raise ValueError(f"it has {source.width} x {source.height} pixels, and the limit is {MAX_PIXELS:,}")
    upright = PIL.ImageOps.exif_transpose(source).convert("RGBA")
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
