"""Gives each request an id, and reports it in the log and the metrics when it has ended."""

import logging
import re
import secrets
import time
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polyrail.server.metrics import Metrics

logger = logging.getLogger("polyrail.requests")

HUNG_UP = 499  # as nginx logs it
POLLED_ROUTES = ("/health", "/metrics")
"""Probes and scrapers would drown the log, so these are logged only at the debug level."""
USABLE_ID = re.compile(r"[A-Za-z0-9_.:/+=-]{1,128}")
"""A client's own id is used only if it cannot break a line of the log or a header."""
ID_HEADERS = (b"x-request-id", b"request-id")
"""OpenAI's clients read the first, and Anthropic's the second."""


@dataclass
class RequestRecord:
    """What a route adds to its line of the log. It never holds the text of a prompt or answer."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    queue_seconds: float | None = None
    error: str | None = None


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope["polyrail.record"]
    return record


class LogRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), HUNG_UP
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if USABLE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        scope["polyrail.record"] = RequestRecord()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, request_id.encode()) for name in ID_HEADERS]
                message = {**message, "headers": [*message["headers"], *ids]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._report(scope, request_id, status, time.perf_counter() - started)

    def _report(self, scope: Scope, request_id: str, status: int, seconds: float) -> None:
        # The route's pattern, since a path is the client's text, and there is no end to them.
        route, record = getattr(scope.get("route"), "path", "other"), record_of(scope)
        self._metrics.responses.labels(route, status).inc()
        if record.queue_seconds is not None:
            self._metrics.queue_time.observe(record.queue_seconds)
            self._metrics.latency.observe(seconds)
        fields = {
            "id": request_id,
            "method": scope["method"][:16],
            "route": route,
            "status": status,
            "prompt_tokens": record.prompt_tokens,
            "cached_tokens": record.cached_tokens,
            "completion_tokens": record.completion_tokens,
            "queue_ms": record.queue_seconds and round(1000 * record.queue_seconds, 1),
            "latency_ms": round(1000 * seconds, 1),
            "error": record.error,
        }
        level = logging.DEBUG if route in POLLED_ROUTES and status == 200 else logging.INFO
        known = {name: value for name, value in fields.items() if value is not None}
        logger.log(level, "request", extra={"fields": known})
