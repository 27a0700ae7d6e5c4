"""An image of a sample, as the engine and the trainer both see it."""

from typing import TypedDict


class Image(TypedDict):
    """Plain data, so that dumps hold it as it is. A group's samples share the one string."""

    png: str  # in base64, and already of its final size
    start: int  # the place of its first token
    rows: int  # of its tokens
    columns: int


def span(image: Image) -> slice:
    return slice(image["start"], image["start"] + image["rows"] * image["columns"])
