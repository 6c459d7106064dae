"""Middleware that checks a request's API key."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from polyrail.server import page
from polyrail.server.errors import ApiError

OPEN_PATHS = {"/health", *page.FILES}
"""The chat page holds no secret, and it is where a person enters the key."""


class Guard:
    """This is plain ASGI, because `BaseHTTPMiddleware` would hide a disconnect from the route."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.strip().encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or self._has_key(Headers(scope=scope)):
            return await self._app(scope, receive, send)
        refusal = ApiError(
            401,
            "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or X-Api-Key.",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )
        return await refusal.response(scope["path"])(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(one.encode("latin-1"), self._key) for one in given)
