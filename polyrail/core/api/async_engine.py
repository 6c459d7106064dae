"""The engine for asyncio programs."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Self

from polyrail.core.api.arguments import (
    Params,
    as_conversations,
    as_prompts,
    open_loop,
    prepare_all,
    prepare_stream,
)
from polyrail.core.api.engine_thread import Driver
from polyrail.core.intake import Prompt
from polyrail.core.outputs import Delta, RequestOutput, Stats
from polyrail.core.params import SamplingParams
from polyrail.text.chat import Chat
from polyrail.text.messages import Conversation
from polyrail.text.tokenizer import Tokenizer


class AsyncEngine:
    """`Engine`'s twin. The model runs on a thread of its own, and all tasks share its steps.

    Cancelling a call aborts its requests. Only the constructor blocks, while the model loads.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._loop = open_loop(model, options)
        self._driver = Driver(self._loop)
        # Also runs at exit, when a thread that is still inside torch would abort the process.
        weakref.finalize(self, self._driver.stop, wait=True)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._loop.tokenizer

    @property
    def max_length(self) -> int:
        return self._loop.max_length

    async def generate(
        self, prompts: str | Sequence[int] | Iterable[str | Sequence[int]], params: Params = None
    ) -> list[RequestOutput]:
        """Continues one prompt or many. A prompt is a string or a list of token ids."""
        return await self._run(as_prompts(prompts), params)

    async def chat(
        self,
        conversations: Conversation | Chat | Iterable[Conversation | Chat],
        params: Params = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, through the model's chat template."""
        return await self._run(as_conversations(conversations), params)

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """Yields the answer to a prompt or a conversation as it comes. Closing this aborts it."""
        self._driver.check()
        request = await asyncio.to_thread(prepare_stream, self._loop, prompt, params)
        async with aclosing(self._driver.run([request], streamed=True)) as steps:
            async for news in steps:
                for _, delta in news:
                    yield delta

    def stats(self) -> Stats:
        """As of the last step, so it does not wait."""
        self._driver.check()
        return self._driver.stats

    async def close(self) -> None:
        """Frees the model, the cache and the threads. Requests that are still running fail."""
        self._driver.stop()
        await asyncio.wrap_future(self._driver.stopped)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, prompts: list[Any], params: Params) -> list[RequestOutput]:
        self._driver.check()
        requests = await asyncio.to_thread(prepare_all, self._loop, prompts, params)
        async for _ in self._driver.run(requests, streamed=False):
            pass
        return [request.result() for request in requests]
