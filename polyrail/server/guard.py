"""Middleware that checks a request's API key, and the size and nesting of its body."""

import asyncio
import hmac

import numpy as np
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polyrail.server.errors import ApiError
from polyrail.server.options import MAX_JSON_DEPTH, ServerOptions

OPEN_PATH = "/health"
DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class Guard:
    """This is plain ASGI, because `BaseHTTPMiddleware` would hide a disconnect from the route."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == OPEN_PATH:
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_key(request.headers)
            body = await self._read(request)
            _check_nesting(body)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        if (key := self._options.api_key) is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        expected = key.strip().encode(errors="surrogateescape")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), expected):
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as Authorization: Bearer KEY.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body, seconds = bytearray(), self._options.client_timeout
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            message = f"The body did not arrive within {seconds:g} seconds (--client-timeout)."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_body_bytes):
            message = f"The body is over {limit} bytes. Send less, or raise --max-body-bytes."
            raise ApiError(413, message, code="request_too_large")


def _check_nesting(body: bytes) -> None:
    """Limit the depth before parsing, since the JSON parser, templates and grammars all recurse."""
    if body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    # Drop the strings, then turn each bracket into +1 or -1. The running sum is the depth.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = b"".join(unescaped.split(b'"')[::2]).translate(DEPTH_CHANGES, NOT_BRACKETS)
    if np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError(400, f"The body is nested more than {MAX_JSON_DEPTH} deep. Flatten it.")
