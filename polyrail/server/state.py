"""What all requests share: the models, the bounded queue, and the threads that read prompts."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from polyrail import AsyncEngine
from polyrail.core.outputs import Task
from polyrail.server.bodies import Body
from polyrail.server.body_reader import BodyReader
from polyrail.server.errors import ApiError
from polyrail.server.metrics import Metrics
from polyrail.server.options import ServedModel, ServerOptions
from polyrail.server.response_store import ResponseStore
from polyrail.server.service import ABANDONED, HttpService

Result = TypeVar("Result")


class ServerState:
    def __init__(
        self, models: Sequence[tuple[ServedModel, AsyncEngine]], options: ServerOptions
    ) -> None:
        self.options = options
        self.responses = ResponseStore(options.response_store_bytes)
        self.services = [HttpService(engine, model, self.responses) for model, engine in models]
        self.metrics = Metrics({service.model: service.engine for service in self.services})
        self.adapter_lock = asyncio.Lock()
        """One adapter is read at a time, which bounds the memory that reading takes."""
        self._num_queued = 0
        self._large_bodies = ThreadPoolExecutor(1, "polyrail-large-bodies")
        self._grammars = ThreadPoolExecutor(4, "polyrail-grammars")
        reads_images = any(engine.info.reads_images for _, engine in models)
        self.bodies = BodyReader(options, self._large_bodies, reads_images)

    def by_name(self) -> dict[str, HttpService]:
        """Every name that a client may send, those of adapters included."""
        services = {name: service for service in self.services for name in service.names}
        for service in self.services:
            services |= {name: service.with_adapter(name) for name in service.engine.loras}
        return services

    def find(self, name: str | None, task: Task = "generate") -> HttpService:
        """A request that names no model gets the first that can do its task."""
        able = (service for service in self.services if task in service.engine.info.tasks)
        default = next(able, self.services[0])
        if name is None:
            return default
        for service in self.services:
            if name in service.names:
                return service
            if name in service.engine.loras:
                return service.with_adapter(name)
        message = f"There is no model {name!r:.100} here. Ask for {default.model!r}."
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

    async def run_in_thread(self, work: Callable[[], Result], body: Body) -> Result:
        """Large bodies and grammars have threads of their own, so they delay no other request.

        If this is cancelled, work that has not begun is dropped, and so are further prompts.
        """
        threads = self._large_bodies if body.is_large else None
        threads = self._grammars if body.has_grammar else threads
        abandoned = threading.Event()

        def run() -> Result:
            ABANDONED.set(abandoned)
            return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(threads, run)
        finally:
            abandoned.set()
