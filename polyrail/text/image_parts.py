"""Images among the parts of a message.

Adaptations and truncation treat a message's content as one string, so each image stands in that
string as one character. It is a lone surrogate, which no user's text can hold, and its code is the
image's number.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from polyrail.errors import RequestError

FIRST_MARKER, MOST_IMAGES = 0xD800, 2048
MARKER = re.compile("([\ud800-\udfff])")
IMAGE_TYPES = ("image_url", "input_image", "image")
"""What OpenAI's two APIs call the part, and what Anthropic's and transformers' do."""
EXAMPLE = '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}'


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def image_source(part: Mapping[str, Any], name: str) -> object:
    """The URL, path, bytes or Pillow image that a part holds. `name` is its message's."""
    match part:
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
        case {"image_url": {"url": source}} | {"source": {"url": source}} if source is not None:
            return source
    for key in ("image_url", "image", "url", "path"):
        if not isinstance(source := part.get(key), Mapping | None):
            return source
    raise RequestError(f"An image of {name} has no URL. It must look like {EXAMPLE}.")


def about_images(text: str, sources: Sequence[object]) -> list[dict[str, Any]]:
    """A conversation of one question, which follows the images that it is about."""
    parts = [{"type": "image_url", "image_url": {"url": source}} for source in sources]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def marker(number: int) -> str:
    if number >= MOST_IMAGES:
        raise RequestError(f"The conversation has more than {MOST_IMAGES:,} images. Send fewer.")
    return chr(FIRST_MARKER + number)


def image_numbers(content: str) -> list[int]:
    return [ord(found) - FIRST_MARKER for found in MARKER.findall(content)]


def without_images(content: str) -> str:
    return MARKER.sub("", content)


def as_parts(text: str) -> list[dict[str, str]]:
    """The parts that a chat template takes."""
    pieces = list(filter(None, MARKER.split(text))) or [""]
    return [
        {"type": "image"} if MARKER.match(piece) else {"type": "text", "text": piece}
        for piece in pieces
    ]
