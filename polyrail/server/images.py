"""Reads the images of a request, from only the places that the operator allows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from polyrail.errors import RequestError
from polyrail.server.service import Service, check_client_is_there
from polyrail.text.image_parts import image_source, is_image
from polyrail.text.image_sources import read_image_file

Message = Mapping[str, Any]


def with_image_files(service: Service, messages: Sequence[Message]) -> Sequence[Message]:
    """Replaces each image's URL with its file, because the engine would read any URL or path."""
    count = sum(is_image(part) for message in messages for part in _parts(message))
    if not count:
        return messages
    service.tokenizer.images.check_count(count)
    allowed = service.allowed_images

    def with_file(part: Any, name: str) -> Any:
        if not is_image(part):
            return part
        check_client_is_there()
        return {"type": "image", "image": read_image_file(image_source(part, name), allowed)}

    return [
        {**message, "content": [with_file(part, f"messages[{place}]") for part in parts]}
        if (parts := _parts(message))
        else message
        for place, message in enumerate(messages)
    ]


def image_bytes_in(body: Mapping[str, Any]) -> int:
    """The bytes of a parsed body that are images, in any of the three chat protocols."""
    images = _images_in(body.get("messages") or body.get("input"))
    total = 0
    for part in images:
        try:
            source = image_source(part, "")
        except RequestError:  # The protocol reports it, with its place.
            continue
        if isinstance(source, str) and source.startswith("data:"):
            total += len(source) + source.count("/")  # Some encoders escape every slash.
    return total


def _images_in(items: object) -> Iterator[Mapping[str, Any]]:
    for item in items if isinstance(items, list) else ():
        if is_image(item):
            yield item
        elif isinstance(item, dict):
            yield from _images_in(item.get("content") or item.get("output"))


def _parts(message: Message) -> Sequence[Any]:
    content = message.get("content")
    return content if isinstance(content, list | tuple) else ()
