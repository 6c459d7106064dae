"""Runs one request's work on the engine for as long as its client listens."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from polyrail import AsyncEngine
from polyrail.errors import PolyrailError
from polyrail.server.answer import Answer, WholeAnswer
from polyrail.server.errors import as_api_error
from polyrail.server.request_log import record_of
from polyrail.server.state import ServerState

logger = logging.getLogger(__name__)

PIECE = 64 * 1024
"""Written at a time, so that a slow reader makes the writer wait instead of filling a buffer."""
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the tokens back
}


class GenerationResponse(Response):
    """An error that is raised before the status is sent becomes an ordinary error response."""

    def __init__(
        self,
        state: ServerState,
        engine: AsyncEngine,
        begin: Callable[[], Awaitable[WholeAnswer]],
        outputs: int,
    ) -> None:
        super().__init__()
        self._state, self._engine, self._begin, self._outputs = state, engine, begin, outputs
        self._is_written = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._record = send, record_of(scope)
        with self._state.queue_slots(self._outputs):
            answering = asyncio.ensure_future(self._answer())
            hanging_up = asyncio.ensure_future(receive())  # the body is read, so only that is left
            try:
                await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                if not answering.done():
                    self._record.error = "disconnected"
                hanging_up.cancel()
                answering.cancel()
            with suppress(asyncio.CancelledError, TimeoutError):
                await answering

    async def _answer(self) -> None:
        answer = await self._begin()
        self._engine.check_health()
        self._state.metrics.prompt_tokens.inc(answer.prompt_tokens)
        try:
            if isinstance(answer, Answer) and answer.streamed:
                await self._stream(answer)
            else:
                await self._whole(answer)
            self._is_written = True
        finally:
            self._count(answer)
        await self._put({"type": "http.response.body"})

    def _count(self, answer: WholeAnswer) -> None:
        """An answer that was given up counts too, with the tokens that it had by then."""
        record, requests, generated = self._record, answer.requests, answer.generated_tokens
        record.prompt_tokens, record.cached_tokens = answer.prompt_tokens, answer.cached_tokens
        record.completion_tokens = answer.completion_tokens if self._is_written else generated
        waits = [request.queue_seconds for request in requests if request.queue_seconds is not None]
        record.queue_seconds = min(waits, default=None)
        self._state.metrics.generated_tokens.inc(record.completion_tokens)

    async def _whole(self, answer: WholeAnswer) -> None:
        steps = self._engine.run(answer.requests)
        deltas = [one async for some in steps for one in some]
        content = await asyncio.to_thread(answer.whole, deltas)
        await self._start({"content-type": "application/json", "content-length": str(len(content))})
        await self._write(content)

    async def _stream(self, answer: Answer) -> None:
        await self._start(STREAM_HEADERS)
        await self._write(answer.opening())
        try:
            async with aclosing(self._engine.run(answer.requests, stream=True)) as steps:
                async for deltas in steps:
                    if answer.has_long_chunks:
                        await self._write(await asyncio.to_thread(answer.chunks, deltas))
                    else:
                        await self._write(answer.chunks(deltas))
        except PolyrailError as error:
            self._record.error = (failure := as_api_error(error)).code
            await self._write(answer.failure(failure))
        else:
            await self._write(answer.ending())

    async def _start(self, headers: dict[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._put({"type": "http.response.start", "status": 200, "headers": raw})

    async def _write(self, content: bytes | bytearray) -> None:
        for start in range(0, len(content), PIECE):
            piece = bytes(content[start : start + PIECE])
            await self._put({"type": "http.response.body", "body": piece, "more_body": True})

    async def _put(self, message: Message) -> None:
        try:
            async with asyncio.timeout(seconds := self._state.options.client_timeout):
                await self._send(message)
        except TimeoutError:
            self._record.error = "stalled"
            logger.warning("Dropping a client that has not read for %g seconds.", seconds)
            raise
