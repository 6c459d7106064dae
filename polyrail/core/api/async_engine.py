"""The engine for asyncio programs."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from polyrail.core.api import arguments
from polyrail.core.api.base import BaseEngine
from polyrail.core.api.engine_thread import Deltas, EngineThread
from polyrail.core.outputs import Delta, EmbeddingOutput, RequestOutput, RerankOutput, Stats
from polyrail.core.params import Params, SamplingParams
from polyrail.core.requests.builder import Prompt
from polyrail.core.requests.pooling import best_first
from polyrail.core.requests.request import BaseRequest
from polyrail.errors import PolyrailError
from polyrail.text.chat import Chat
from polyrail.text.messages import Conversation
from polyrail.text.truncation import Side


class AsyncEngine(BaseEngine):
    """`Engine` for asyncio. The model runs on its own thread, and all tasks share its steps.

    Cancelling a call aborts its requests. Only the constructor blocks, while the model loads.
    """

    def _start(self) -> None:
        self._thread = EngineThread(self._loop)
        # Also runs at exit, when a thread that is still inside torch would abort the process.
        weakref.finalize(self, self._thread.stop, wait=True)

    async def generate(
        self, prompts: str | Sequence[int] | Iterable[str | Sequence[int]], params: Params = None
    ) -> list[RequestOutput]:
        """Continues one prompt or many. A prompt is a string or a list of token ids."""
        return await self._run_to_end(arguments.as_prompts(prompts), params)

    async def chat(
        self,
        conversations: Conversation | Chat | Iterable[Conversation | Chat],
        params: Params = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, through the model's chat template."""
        return await self._run_to_end(arguments.as_conversations(conversations), params)

    async def embed(
        self,
        texts: str | Sequence[int] | Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: Side | None = None,
    ) -> list[EmbeddingOutput]:
        """As `Engine.embed`."""
        self.check_health()
        requests = await asyncio.to_thread(
            self._prepare_embeddings,
            texts,
            prompt_name=prompt_name,
            dimensions=dimensions,
            truncate=truncate,
        )
        await self._finish(requests)
        return await asyncio.to_thread(lambda: [request.result() for request in requests])

    async def rerank(
        self, query: str, documents: Iterable[str], *, truncate: Side | None = None
    ) -> list[RerankOutput]:
        """Scores each document for the query, and returns them best first."""
        self.check_health()
        requests = await asyncio.to_thread(self.prepare_rerank, query, documents, truncate=truncate)
        await self._finish(requests)
        return best_first(requests)

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """Yields the answer to a prompt or a conversation as it comes. Closing this aborts it."""
        self.check_health()
        request = arguments.streamable(await asyncio.to_thread(self.prepare, prompt, params))
        async with aclosing(self.run([request], stream=True)) as steps:
            async for deltas in steps:
                for _, delta in deltas:
                    yield delta

    def run(
        self, requests: Iterable[BaseRequest], stream: bool = False
    ) -> AsyncGenerator[Deltas, None]:
        """Yields lists of (index of a request, delta). Closing this aborts the requests.

        Without `stream`, each output comes whole, in one delta. A request that fails raises.
        """
        for request in (requests := list(requests)):
            self._claim(request)
        return self._thread.run(requests, stream)

    async def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """As `Engine.load_lora`."""
        change = await asyncio.to_thread(self._loop.adapters.read, name, path)
        await self._thread.between_steps(partial(self._add_adapter, name, change))

    async def unload_lora(self, name: str) -> None:
        """As `Engine.unload_lora`."""
        await self._thread.between_steps(partial(self._remove_adapter, name))

    def stats(self) -> Stats:
        """Returns the statistics as of the last step, without waiting for the one under way."""
        self.check_health()
        return self._thread.stats

    def count_requests(self) -> tuple[int, int]:
        """How many unfinished requests have had a token, and how many wait for their first."""
        return self._thread.count_requests()

    def on_token(self, callback: Callable[[float, bool], None]) -> None:
        """The callback gets each request's wait for a token, in seconds, and whether it is the
        first. It runs on the engine's thread, so it must be quick and must not raise."""
        self._thread.on_token = callback

    def check_health(self) -> None:
        """Raises if the engine is closed or has died."""
        self._thread.check_health()

    def shutdown(self) -> None:
        """Starts to close the engine, and returns at once. Any thread may call it."""
        self._thread.stop()

    async def wait_closed(self) -> PolyrailError | None:
        """Returns once the engine has stopped: with the error that killed it, if one did."""
        return await asyncio.wrap_future(self._thread.stopped)

    async def close(self) -> None:
        """Frees the model, the cache and the threads. Requests that are still running fail."""
        self.shutdown()
        await self.wait_closed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run_to_end(self, prompts: list[Any], params: Params) -> list[RequestOutput]:
        self.check_health()
        requests = await asyncio.to_thread(arguments.prepare_all, self.prepare, prompts, params)
        await self._finish(requests)
        return [request.result() for request in requests]

    async def _finish(self, requests: Iterable[BaseRequest]) -> None:
        async for _ in self.run(requests):
            pass
