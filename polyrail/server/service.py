"""One model as the routes see it: its engine, its names and its settings."""

import random
import threading
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from typing import Any, Self

from polyrail import AsyncEngine, Request, SamplingParams
from polyrail.core.api.arguments import prepare_all
from polyrail.core.api.base import BaseEngine
from polyrail.errors import RequestError
from polyrail.server.errors import ApiError
from polyrail.server.options import MAX_ANSWER_ENTRIES, ServedModel
from polyrail.server.response_store import ResponseStore
from polyrail.text.image_sources import Allowed
from polyrail.text.tokenizer import Tokenizer

ABANDONED: ContextVar[threading.Event] = ContextVar("abandoned")
"""On a thread that prepares a request: is set once that request's client has left."""


def check_client_is_there() -> None:
    if (abandoned := ABANDONED.get(None)) and abandoned.is_set():
        raise RequestError("The client has left.")


class Service:
    def __init__(self, engine: BaseEngine, model: ServedModel, responses: ResponseStore) -> None:
        self.engine, self.options, self.responses = engine, model.options, responses
        self.names, self.model = model.names, model.names[0]
        self.adapter: str | None = None
        hosts = {host.lower() for host in self.options.allowed_image_hosts}
        hosts |= {host.strip("[]") for host in hosts}
        self.allowed_images: Allowed | None = Allowed(hosts, self.options.allowed_image_folder)
        """Where a request's images may come from. None allows any place."""
        self._seeds = None if self.options.seed is None else random.Random(self.options.seed)

    def with_adapter(self, name: str) -> Self:
        adapted = copy(self)
        adapted.model = adapted.adapter = name
        return adapted

    @property
    def tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise RequestError("The model has no tokenizer files. Complete token ids instead.")
        return self.engine.tokenizer

    def prepare(self, prompts: list[Any], params: SamplingParams) -> list[Request]:
        """It may take long, so the server calls it inside `run_in_thread`."""
        if self.adapter is not None:
            params = replace(params, lora=self.adapter)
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
        check_client_is_there()
        return self.engine.prepare(prompt, params, sample=True)


class HttpService(Service):
    """The server's, as opposed to a batch job's. Its engine runs on a thread of its own."""

    engine: AsyncEngine
