"""Closes connections that send no request, so that they cannot use up the open files."""

import asyncio
import resource
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

ACCEPT_BATCH = 32
"""asyncio accepts this many sockets at a time, and a few batches pass before one can be closed."""
SPARE_FILES = 8 * ACCEPT_BATCH
MOST_FILES = 65536


def most_connections() -> int:
    """Raise the limit on open files as far as is allowed, and return what is left for sockets."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (MOST_FILES if one == resource.RLIM_INFINITY else one for one in limits)
    with suppress(ValueError, OSError):
        if soft < (wanted := min(hard, MOST_FILES)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
            soft = wanted
    return max(soft - SPARE_FILES, soft // 4)


def timed_protocol(seconds: float, limit: int) -> type[H11Protocol]:
    """uvicorn times a connection only between an answer and the next request's first byte."""
    idle: dict[H11Protocol, None] = {}
    """The connections with no request under way, oldest first."""

    class TimedProtocol(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            idle[self] = None
            self._await_headers()
            if len(self.connections) > limit:
                del idle[oldest := next(iter(idle))]
                self.connections.discard(oldest)
                oldest.transport.abort()

        def data_received(self, data: bytes) -> None:
            self._await_headers()
            super().data_received(data)
            if self._is_busy:
                self._stop_waiting()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            # An answer that is still being sent must not be cut off to make room.
            is_sending = self.transport.is_closing() or self.transport.get_write_buffer_size()
            if not (self._is_busy or is_sending):
                idle[self] = None

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(exc)

        @property
        def _is_busy(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        def _await_headers(self) -> None:
            if self._timer is None and not self._is_busy:
                self._timer = self.loop.call_later(seconds, self.transport.abort)

        def _stop_waiting(self) -> None:
            idle.pop(self, None)
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    return TimedProtocol
