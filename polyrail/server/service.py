"""What all requests share: the engine, the bounded queue, and the threads that read prompts."""

import asyncio
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from polyrail import AsyncEngine, Request, SamplingParams
from polyrail.core.api.arguments import prepare_all
from polyrail.errors import RequestError
from polyrail.server.bodies import Body
from polyrail.server.body_reader import BodyReader
from polyrail.server.errors import ApiError
from polyrail.server.metrics import Metrics
from polyrail.server.options import MAX_ANSWER_ENTRIES, ServerOptions
from polyrail.server.response_store import ResponseStore
from polyrail.text.tokenizer import Tokenizer

Result = TypeVar("Result")


class Service:
    def __init__(self, engine: AsyncEngine, model: str, options: ServerOptions) -> None:
        self.engine, self.model, self.options = engine, model, options
        self.names = list(dict.fromkeys([model, *options.model_aliases]))
        self.metrics = Metrics(engine)
        self.responses = ResponseStore(options.response_store_bytes)
        self._num_queued = 0
        self._large_bodies = ThreadPoolExecutor(1, "polyrail-large-bodies")
        self._grammars = ThreadPoolExecutor(4, "polyrail-grammars")
        self.bodies = BodyReader(options, self._large_bodies)
        self._seeds = None if options.seed is None else random.Random(options.seed)
        self._on_thread = threading.local()

    @property
    def tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise RequestError("The model has no tokenizer files. Complete token ids instead.")
        return self.engine.tokenizer

    def check_model(self, name: str | None) -> None:
        if name not in (None, *self.names):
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

    async def run_in_thread(self, work: Callable[[], Result], body: Body) -> Result:
        """Large bodies and grammars have threads of their own, so they delay no other request.

        If this is cancelled, work that has not begun is dropped, and so are further prompts.
        """
        threads = self._large_bodies if body.is_large else None
        threads = self._grammars if body.has_grammar else threads
        abandoned = threading.Event()

        def run() -> Result:
            self._on_thread.abandoned = abandoned
            return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(threads, run)
        finally:
            abandoned.set()

    def prepare(self, prompts: list[Any], params: SamplingParams) -> list[Request]:
        """Call it inside `run_in_thread`."""
        if self._seeds and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(63))
        if params.logprobs is None:
            return prepare_all(self._prepare_one, prompts, params)
        per_token = len(prompts) * params.n * (1 + params.logprobs)
        most = MAX_ANSWER_ENTRIES // per_token
        requests = prepare_all(self._prepare_one, prompts, params)
        if all(request.max_output <= most for request in requests):
            return requests
        if params.max_tokens is None and most >= max(1, params.min_tokens or 0):
            return prepare_all(self._prepare_one, prompts, replace(params, max_tokens=most))
        raise ApiError(
            400,
            f"An answer may have {MAX_ANSWER_ENTRIES:,} log-probabilities, which is {most:,} "
            "tokens for each of these outputs. Lower max_tokens, n or the number of alternatives.",
            "max_tokens",
        )

    def _prepare_one(self, prompt: Any, params: SamplingParams) -> Request:
        if self._on_thread.abandoned.is_set():
            raise RequestError("The client has left.")
        return self.engine.prepare(prompt, params, sample=True)
