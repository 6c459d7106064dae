"""Receives and parses request bodies, within limits of size, time and shape."""

import asyncio
import json
import re
from concurrent.futures import Executor
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from polyrail.server.bodies import Body
from polyrail.server.errors import ApiError
from polyrail.server.images import image_bytes_in
from polyrail.server.options import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, ServerOptions

LARGE_BODY = 64 * 1024
"""A larger body is parsed and tokenised on a thread that takes one at a time."""
MOST_BODIES = 64
"""The bodies that are arriving, or waiting for that thread, may be this many of the largest."""
MOST_BODIES_OF_IMAGES = 8
BASE64 = re.compile(rb'(?:base64,|"data":\s?")[A-Za-z0-9+/=\\]{256,}')
DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
NOT_AN_OBJECT = "Send a JSON object, with Content-Type: application/json."

Parsed = TypeVar("Parsed", bound=Body)


class BodyReader:
    def __init__(self, options: ServerOptions, large_bodies: Executor, reads_images: bool) -> None:
        self._options, self._large_bodies = options, large_bodies
        self._image_bytes = options.max_body_image_bytes if reads_images else 0
        self._bytes_held = 0

    async def read(self, request: Request, kind: type[Parsed]) -> Parsed:
        content = bytearray()
        try:
            await self._receive(request, content)
            # A page of another origin can post any other type without the browser asking first.
            media_type = request.headers.get("content-type", "").partition(";")[0].strip()
            if not re.fullmatch(r"application/(.+\+)?json", media_type.lower()):
                raise ApiError(400, NOT_AN_OBJECT)
            if len(content) <= LARGE_BODY:
                return self._parse(content, kind)
            event_loop = asyncio.get_running_loop()
            return await event_loop.run_in_executor(self._large_bodies, self._parse, content, kind)
        finally:
            self._bytes_held -= len(content)

    async def _receive(self, request: Request, content: bytearray) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        seconds = self._options.client_timeout
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    content += chunk
                    self._bytes_held += len(chunk)
                    self._check_size(len(content))
        except TimeoutError:
            message = f"The body did not arrive within {seconds:g} seconds (--client-timeout)."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        except ClientDisconnect:
            raise ApiError(400, "The body was cut off.", code="disconnected") from None

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_body_bytes) + self._image_bytes:
            raise self._too_large()
        most_held = MOST_BODIES * limit + MOST_BODIES_OF_IMAGES * self._image_bytes
        if size > LARGE_BODY and self._bytes_held > most_held:
            message = "Too many large bodies are waiting to be read. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})

    def _too_large(self) -> ApiError:
        limit, flags = f"{self._options.max_body_bytes} bytes", "--max-body-bytes"
        if self._image_bytes:
            limit += f", and {self._image_bytes} more of images"
            flags += " or --max-body-image-bytes"
        message = f"The body is over {limit}. Send less, or raise {flags}."
        return ApiError(413, message, code="request_too_large")

    def _parse(self, content: bytearray, kind: type[Parsed]) -> Parsed:
        excess = len(content) - self._options.max_body_bytes
        # Only base64 is quick to parse in such amounts.
        if excess > 0 and excess > sum(run.end() - run.start() for run in BASE64.finditer(content)):
            raise self._too_large()
        given = _json_object(content)
        if excess > 0 and excess > image_bytes_in(given):
            raise self._too_large()
        body = _validated(given, kind)
        body._is_large = len(content) > LARGE_BODY
        return body


def parse_body(content: bytes, kind: type[Parsed]) -> Parsed:
    """For a body that did not come over HTTP."""
    return _validated(_json_object(content), kind)


def _json_object(content: bytes | bytearray) -> dict[str, Any]:
    _check_shape(bytes(content))
    try:
        given = json.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(given, dict):
        raise ApiError(400, NOT_AN_OBJECT)
    return given


def _validated(given: dict[str, Any], kind: type[Parsed]) -> Parsed:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
        param = "".join(steps).removeprefix(".")
        raise ApiError(400, f"{param or 'The body'}: {problem['msg']}.", param or None) from None


def _check_shape(content: bytes) -> None:
    """This comes before parsing, since the JSON parser, templates and grammars all recurse."""
    if content.count(b"[") + content.count(b"{") <= MAX_JSON_DEPTH:
        return
    # Drop the strings, then turn each bracket into +1 or -1. The running sum is the depth.
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = b"".join(unescaped.split(b'"')[::2]).translate(DEPTH_CHANGES, NOT_BRACKETS)
    if np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError(400, f"The body is nested more than {MAX_JSON_DEPTH} deep. Flatten it.")
    if steps.count(1) > MAX_JSON_CONTAINERS:
        raise ApiError(
            400,
            f"The body has more than {MAX_JSON_CONTAINERS:,} arrays and objects. "
            "Send fewer messages, parts or tools.",
        )
