"""What `Engine` and `AsyncEngine` share: loading a model, describing it and preparing requests."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Unpack
from weakref import WeakSet

from polyrail.core.api import arguments
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.core.engine.loading import start_loop
from polyrail.core.execution.adapters import AdapterChange
from polyrail.core.options import EngineKeywords, EngineOptions
from polyrail.core.outputs import EngineInfo, Task
from polyrail.core.params import SamplingParams
from polyrail.core.requests.builder import Prompt
from polyrail.core.requests.pooling import EmbeddingRequest, RerankRequest
from polyrail.core.requests.request import BaseRequest, Request
from polyrail.errors import OptionError, RequestError
from polyrail.text.tokenizer import Tokenizer
from polyrail.text.truncation import Side

FORKED = "An engine does not survive a fork. Make one in this process."


class BaseEngine(ABC):
    def __init__(
        self,
        model: str | os.PathLike[str],
        options: EngineOptions | None = None,
        **overrides: Unpack[EngineKeywords],
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise OptionError(f"model must be a hub name or a folder, not {model!r:.60}.")
        if not isinstance(options, EngineOptions | None):
            raise OptionError(f"options must be an EngineOptions, not {options!r:.60}.")
        options = EngineOptions.named({**(vars(options) if options else {}), **overrides})
        follow_if_launched(os.fspath(model), options)
        self._loop = start_loop(os.fspath(model), options)
        self._prepared: WeakSet[BaseRequest] = WeakSet()
        with ExitStack() as on_failure:
            on_failure.callback(self._loop.close)
            for name, path in options.named_loras.items():
                self._add_adapter(name, self._loop.adapters.read(name, path))
            on_failure.pop_all()
        self._start()

    @property
    def info(self) -> EngineInfo:
        return self._loop.info

    @property
    def tokenizer(self) -> Tokenizer | None:
        """For `encode(text).ids`, `encode_chat(messages).ids` and `decode(ids)`."""
        return self._loop.tokenizer

    @property
    def loras(self) -> tuple[str, ...]:
        """The names of the adapters that a request can choose now."""
        return self._loop.adapters.names

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its output can have together.

        An encoder-decoder has as many for each, if the cache holds both.
        """
        return self._loop.max_length

    def check_task(self, task: Task) -> None:
        """Raises a `RequestError` that says why, unless the task is one of `info.tasks`."""
        if task not in self.info.tasks:
            raise self._loop.tasks.refusal(task)

    def prepare(
        self, prompt: Prompt, params: SamplingParams | None = None, *, sample: bool = False
    ) -> Request:
        """Tokenises and validates a prompt or a conversation, for `run`. It starts nothing.

        With `sample`, an unset temperature means sampling, as in OpenAI's API, and not greedy.
        It blocks, so an `AsyncEngine`'s is called on a worker thread.
        """
        params = params or SamplingParams()
        params = self._loop.defaults.sampling(params) if sample else params
        self._prepared.add(request := self._loop.prepare(prompt, params))
        return request

    def prepare_embedding(
        self,
        text: str | Sequence[int],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: Side | None = None,
    ) -> EmbeddingRequest:
        """As `prepare`, for one text of `embed`."""
        builder = self._loop.tasks.pooling_builder("embed")
        self._prepared.add(request := builder.embedding(text, prompt_name, dimensions, truncate))
        return request

    def prepare_rerank(
        self, query: str, documents: Iterable[str], *, truncate: Side | None = None
    ) -> list[RerankRequest]:
        """As `prepare`, with a request for each document of `rerank`."""
        builder = self._loop.tasks.pooling_builder("rerank")
        requests = list(builder.rerank(query, arguments.as_list(documents), truncate))
        self._prepared.update(requests)
        return requests

    def _prepare_embeddings(self, texts: object, **settings: Any) -> list[EmbeddingRequest]:
        self.check_task("embed")  # This refusal is about no text in particular.
        prepare = partial(self.prepare_embedding, **settings)
        return arguments.prepare_each(prepare, arguments.as_texts(texts), "Text")

    def _add_adapter(self, name: str, change: AdapterChange) -> None:
        """This and `_remove_adapter` must not run during a step."""
        self._loop.adapters.add(name, change, self._loop.change_adapters)

    def _remove_adapter(self, name: str) -> None:
        self._loop.adapters.remove(name)
        self._loop.adapters.free_unused(self._loop.change_adapters)

    @abstractmethod
    def _start(self) -> None:
        """Sets up whatever will step the loop, once the model has loaded."""

    def _claim(self, request: BaseRequest) -> None:
        """Takes a request out of those that this engine has prepared and not yet run."""
        if request not in self._prepared:
            raise RequestError("run takes requests from this engine's prepare, and each only once.")
        self._prepared.remove(request)
