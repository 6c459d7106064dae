"""Writes JSON bodies and server-sent events."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import Response

Json = dict[str, Any]

# The output is ASCII, because UTF-8 cannot encode a lone surrogate, and some clients treat U+2028
# as the end of a line.
ENCODER = json.JSONEncoder(separators=(",", ":"), default=list)


def as_json(content: object) -> bytes:
    return ENCODER.encode(content).encode()


def as_large_json(content: object, depth: int) -> bytearray:
    """Encode each value at `depth` by itself, since one call for all would hold the GIL too long.

    A list may be given as an iterator, so that its items never exist all at once.
    """
    written = bytearray()

    def write(value: object, depth: int) -> None:
        if not depth or not isinstance(value, dict | list | Iterator):
            written.extend(as_json(value))
            return
        is_object = isinstance(value, dict)
        written.extend(b"{" if is_object else b"[")
        for place, item in enumerate(value):
            written.extend(b"," if place else b"")
            if isinstance(value, dict):
                written.extend(as_json(item) + b":")
                item = value[item]
            write(item, depth - 1)
        written.extend(b"}" if is_object else b"]")

    write(content, depth)
    return written


def event(content: Json) -> bytes:
    return b"data: %s\n\n" % as_json(content)


def named_event(name: str, content: Json) -> bytes:
    return b"event: %s\n%s" % (name.encode(), event({"type": name} | content))


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(as_json(content), status, headers, "application/json")
