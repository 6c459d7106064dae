"""`Engine`, for programs that block. It has no thread of its own: waiting callers run the steps."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self, TypeVar

import torch

from polyrail.core.api import arguments
from polyrail.core.api.base import FORKED, BaseEngine
from polyrail.core.engine.loop import CLOSED
from polyrail.core.outputs import Delta, EmbeddingOutput, RequestOutput, RerankOutput, Stats
from polyrail.core.params import Params, SamplingParams
from polyrail.core.requests.builder import Prompt
from polyrail.core.requests.pooling import best_first
from polyrail.core.requests.request import BaseRequest, Request
from polyrail.errors import PolyrailError
from polyrail.interrupts import deferred_interrupt
from polyrail.text.chat import Chat
from polyrail.text.messages import Conversation
from polyrail.text.truncation import Side

Prepared = TypeVar("Prepared", bound=BaseRequest)


class Engine(BaseEngine):
    """A loaded model. Calls from several threads are batched into the same steps.

    `model` is a hub name or a folder. Give options as keywords, as an `EngineOptions`, or as both,
    in which case the keywords win.
    """

    def _start(self) -> None:
        self._lock, self._fairness_lock = threading.Lock(), threading.Lock()
        self._abandoned: deque[BaseRequest] = deque()
        self._inboxes: dict[BaseRequest, dict[Any, None]] = {}
        """For each request of a `run`: where to note that a step, on any thread, has served it."""
        self._closed = False
        self._process = os.getpid()

    def generate(
        self, prompts: str | Sequence[int] | Iterable[str | Sequence[int]], params: Params = None
    ) -> list[RequestOutput]:
        """Continues one prompt or many. A prompt is a string or a list of token ids."""
        return self._run_to_end(arguments.as_prompts(prompts), params)

    def chat(
        self,
        conversations: Conversation | Chat | Iterable[Conversation | Chat],
        params: Params = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, through the model's chat template.

        A `Chat` is a conversation with tools, or with arguments for the template.
        """
        return self._run_to_end(arguments.as_conversations(conversations), params)

    def embed(
        self,
        texts: str | Sequence[int] | Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: Side | None = None,
    ) -> list[EmbeddingOutput]:
        """Embeds one text or many. Token ids are taken as they are, with nothing added.

        `prompt_name` picks one of the checkpoint's prompts, such as "query". A text that is too
        long is refused, unless `truncate` names the side to cut.
        """
        requests = self._prepare_embeddings(
            texts, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
        )
        self._finish(requests)
        return [request.result() for request in requests]

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: Side | None = None
    ) -> list[RerankOutput]:
        """Scores each document for the query, and returns them best first."""
        self._finish(requests := self.prepare_rerank(query, documents, truncate=truncate))
        return best_first(requests)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[Delta, None, None]:
        """Yields the answer to a prompt or a conversation as it comes. Closing this aborts it."""
        return self._stream(arguments.streamable(self.prepare(prompt, params)))

    def run(
        self, requests: Iterable[Prepared | None], stream: bool = False
    ) -> Generator[dict[Prepared, list[Delta]], None, None]:
        """Runs steps until the requests have finished. Closing this aborts those that have not.

        After each step it yields the requests that got a token or failed, each with its new deltas
        if `stream` is set. `requests` is read lazily: a None holds the rest back for one step.
        """
        pending, inbox, unfinished = iter(requests), dict[Prepared, None](), set[Prepared]()
        try:
            while True:
                arrivals, is_exhausted = _take_until_none(pending)
                if is_exhausted and not (arrivals or unfinished):
                    return
                with self._locked():
                    for request in arrivals:
                        self._claim(request)
                        unfinished.add(request)
                        self._inboxes[request] = inbox
                        self._loop.submit(request)
                    if unfinished and not inbox:
                        self._step()
                    served = {one: one.take_deltas() if stream else [] for one in inbox}
                    inbox.clear()
                    for request in [one for one in served if one.finished]:
                        unfinished.remove(request)
                        del self._inboxes[request]
                yield served
        finally:
            self._abandoned.extend(unfinished)

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads an adapter from a folder or the hub, for `SamplingParams(lora=name)`."""
        change = self._loop.adapters.read(name, path)
        with self._locked():
            self._add_adapter(name, change)

    def unload_lora(self, name: str) -> None:
        """Requests that already have the adapter finish with it, and then its memory is freed."""
        with self._locked():
            self._remove_adapter(name)

    def update_weights(
        self, weights: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
    ) -> None:
        """Overwrites some or all of the weights, in place. A refused update changes nothing.

        Names and shapes are those of the checkpoint, or of transformers' `state_dict()`. Nothing
        that was cached is used again, and running requests go on with the new weights.
        """
        self.check_health()
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        update = self._loop.executor.runner.parameter_map.update_from(pairs)
        with self._locked():
            self._loop.update_weights(update)

    def stats(self) -> Stats:
        with self._locked():
            return self._loop.stats()

    def check_health(self) -> None:
        """Raises if the engine is closed or has lost a rank, so that no request can succeed."""
        self._loop.check_health()

    def close(self) -> None:
        """Frees the model, the cache and the threads. Requests that are still running fail."""
        with deferred_interrupt(), self._fairness_lock, self._lock:
            self._closed = True
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_to_end(self, prompts: list[Any], params: Params) -> list[RequestOutput]:
        requests = arguments.prepare_all(self._loop.prepare, prompts, params)
        self._finish(requests)
        return [request.result() for request in requests]

    def _finish(self, requests: Sequence[BaseRequest]) -> None:
        try:
            with self._locked():
                for request in requests:
                    self._loop.submit(request)
            for index, request in enumerate(requests):
                while not self._step_until_finished(request):
                    pass
                if request.error is not None:
                    raise arguments.naming_prompt(request.error, index, len(requests))
        finally:
            self._abandoned.extend(request for request in requests if not request.finished)

    def _step_until_finished(self, request: BaseRequest) -> bool:
        """Keeps the lock over many steps, and returns False early if anything else needs it."""
        with self._locked() as interrupts, torch.inference_mode():
            while not request.finished:
                self._step()
                if interrupts or self._abandoned or self._fairness_lock.locked():
                    break
            return request.finished

    def _stream(self, request: Request) -> Generator[Delta, None, None]:
        with closing(self.run([request], stream=True)) as steps:
            for served in steps:
                yield from served.get(request, ())
        if request.error is not None:
            raise request.error

    def _step(self) -> None:
        served: Iterable[BaseRequest] = self._inboxes  # a step that raises fails every request
        try:
            served = self._loop.step()
        finally:
            for request in served if self._inboxes else ():
                if (inbox := self._inboxes.get(request)) is not None:
                    inbox[request] = None

    @contextmanager
    def _locked(self) -> Iterator[list[Any]]:
        """Gives the loop to one thread, and defers Ctrl-C. Yields the interrupts that have come."""
        if os.getpid() != self._process:
            raise PolyrailError(FORKED)
        with deferred_interrupt() as interrupts, ExitStack() as held:
            with self._fairness_lock:  # keeps a busy thread from starving the others
                held.enter_context(self._lock)
            if self._closed:
                raise PolyrailError(CLOSED)
            # Aborts wait until here, since the garbage collector may close a stream mid-step.
            while self._abandoned:
                self._inboxes.pop(request := self._abandoned.popleft(), None)
                self._loop.abort(request)
            yield interrupts


def _take_until_none(requests: Iterator[Prepared | None]) -> tuple[list[Prepared], bool]:
    """Returns the requests before the next None, and whether the iterator is exhausted."""
    taken: list[Prepared] = []
    for request in requests:
        if request is None:
            return taken, False
        taken.append(request)
    return taken, True
