"""The public face of the engine."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch

from polyrail.core.api.arguments import (
    Params,
    as_conversations,
    as_prompts,
    naming_prompt,
    open_loop,
    prepare_all,
    prepare_stream,
)
from polyrail.core.intake import Prompt
from polyrail.core.loop import Loop
from polyrail.core.outputs import Delta, RequestOutput, Stats
from polyrail.core.params import SamplingParams
from polyrail.core.request import Request
from polyrail.errors import PolyrailError
from polyrail.interrupts import deferred_interrupt
from polyrail.text.chat import Chat
from polyrail.text.messages import Conversation
from polyrail.text.tokenizer import Tokenizer


class Engine:
    """A loaded model. Calls from several threads share its steps.

    `model` is a hub name or a folder. The options are the fields of `EngineOptions`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._loop = open_loop(model, options)
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()
        self._abandoned: deque[Request] = deque()
        self._closed = False
        self._process = os.getpid()

    @property
    def tokenizer(self) -> Tokenizer | None:
        """For `encode(text).ids`, `encode_chat(messages).ids` and `decode(ids)`."""
        return self._loop.tokenizer

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its output can have together.

        An encoder-decoder has as many for each, if the cache holds both.
        """
        return self._loop.max_length

    def generate(
        self, prompts: str | Sequence[int] | Iterable[str | Sequence[int]], params: Params = None
    ) -> list[RequestOutput]:
        """Continues one prompt or many. A prompt is a string or a list of token ids."""
        return self._run(as_prompts(prompts), params)

    def chat(
        self,
        conversations: Conversation | Chat | Iterable[Conversation | Chat],
        params: Params = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, through the model's chat template.

        A `Chat` is a conversation with tools, or with arguments for the template.
        """
        return self._run(as_conversations(conversations), params)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[Delta, None, None]:
        """Yields the answer to a prompt or a conversation as it comes. Closing this aborts it."""
        return self._stream(prepare_stream(self._loop, prompt, params))

    def stats(self) -> Stats:
        with self._turn() as loop:
            return loop.stats()

    def close(self) -> None:
        """Frees the model, the cache and the threads. Requests that are still running fail."""
        with deferred_interrupt(), self._next_in_line, self._lock:
            self._closed = True
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, prompts: list[Any], params: Params) -> list[RequestOutput]:
        requests = prepare_all(self._loop, prompts, params)
        results = []
        with self._submitted(requests):
            for index, request in enumerate(requests):
                while not self._steps_for(request):
                    pass
                with naming_prompt(index, len(requests)):
                    results.append(request.result())
        return results

    def _steps_for(self, request: Request) -> bool:
        """Runs steps until something else needs the loop. Says whether the request has finished."""
        with self._turn() as loop, torch.inference_mode():
            while not request.finished:
                loop.step()
                if self._interrupts or self._abandoned or self._next_in_line.locked():
                    break
            return request.finished

    def _stream(self, request: Request) -> Generator[Delta, None, None]:
        with self._submitted([request]):
            finished = False
            while not finished:
                with self._turn() as loop:
                    if not (deltas := request.take_deltas()) and not request.finished:
                        loop.step()
                        deltas = request.take_deltas()
                    finished = request.finished
                yield from deltas
            if request.error is not None:
                raise request.error

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        try:
            with self._turn() as loop:
                for request in requests:
                    loop.submit(request)
            yield
        finally:
            # No lock here: the garbage collector may close a stream in the middle of a step.
            self._abandoned.extend(request for request in requests if not request.finished)

    @contextmanager
    def _turn(self) -> Iterator[Loop]:
        """The loop, for one thread. The outer lock stops a busy thread from starving the others."""
        if os.getpid() != self._process:
            raise PolyrailError("An engine does not survive a fork. Make one in this process.")
        with deferred_interrupt() as interrupts, ExitStack() as held:
            with self._next_in_line:
                held.enter_context(self._lock)
            self._interrupts = interrupts
            if self._closed:
                raise PolyrailError("The engine is closed. Make a new one.")
            while self._abandoned:
                self._loop.abort(self._abandoned.popleft())
            yield self._loop
