"""What all requests share: the engine, the bounded queue, and the threads that read prompts."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from polyrail import AsyncEngine, Request, SamplingParams
from polyrail.core.api.arguments import prepare_all
from polyrail.errors import RequestError
from polyrail.server.bodies import Body
from polyrail.server.errors import ApiError
from polyrail.server.metrics import Metrics
from polyrail.server.options import ServerOptions
from polyrail.text.tokenizer import Tokenizer

LARGE_BODY = 64 * 1024

Result = TypeVar("Result")


class Service:
    def __init__(self, engine: AsyncEngine, model: str, options: ServerOptions) -> None:
        self.engine, self.model, self.options = engine, model, options
        self.metrics = Metrics(engine)
        self._num_queued = 0
        self._large_bodies = ThreadPoolExecutor(1, "polyrail-large-bodies")
        self._grammars = ThreadPoolExecutor(4, "polyrail-grammars")

    @property
    def tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise RequestError("The model has no tokenizer files. Complete token ids instead.")
        return self.engine.tokenizer

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model):
            message = f"There is no model {name!r:.100} here. Ask for {self.model!r}."
            raise ApiError(404, message, "model", "model_not_found")

    @contextmanager
    def queue_slots(self, outputs: int) -> Iterator[None]:
        """They are held until the answer is sent, so they also bound what slow readers keep."""
        if outputs > (most := self.options.max_queue):
            raise ApiError(
                400,
                f"The request asks for {outputs} outputs, and the queue holds {most}. "
                "Send fewer prompts, lower n, or raise --max-queue.",
            )
        if self._num_queued + outputs > most:
            message = f"The queue of {most} outputs is full (--max-queue). Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._num_queued += outputs
        try:
            yield
        finally:
            self._num_queued -= outputs

    async def run_in_thread(self, work: Callable[[], Result], body: Body, size: int) -> Result:
        """Large bodies and grammars have threads of their own, so they delay no other request."""
        threads = self._large_bodies if size > LARGE_BODY else None
        threads = self._grammars if body.has_grammar else threads
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def prepare(self, prompts: list[Any], params: SamplingParams) -> list[Request]:
        return prepare_all(partial(self.engine.prepare, sample=True), prompts, params)
