"""Data parallelism: rank 0 runs one replica, and passes requests to the least loaded of all.

Each of the others is a whole loop, so only prompts go out and only tokens come back, as JSON.
"""

import json
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

from polyrail.core.distributed.link import Link, wait_for_any
from polyrail.core.intake import Prompt
from polyrail.core.options import EngineOptions
from polyrail.core.outputs import Stats
from polyrail.core.parallel.leader import Leader
from polyrail.core.parallel.relay import News, apply_news, describe
from polyrail.core.params import SamplingParams
from polyrail.core.request import Request
from polyrail.errors import PolyrailError, RequestError

PATIENCE = 0.02
"""A step that waits for another replica returns after so long, so that new requests get in."""


@dataclass(eq=False)
class Remote:
    """What rank 0 knows of another replica."""

    link: Link
    stats: Stats
    requests: dict[int, Request] = field(default_factory=dict)
    load: int = 0
    news: deque[News] = field(default_factory=deque)
    heard: float = 0

    def listen(self) -> None:
        while self.link.has_message():
            report = json.loads(self.link.receive())
            self.stats = Stats(**report["stats"])
            self.news += report["news"]
            self.heard = time.monotonic()


class Router(Leader):
    def __init__(self, model: str, options: EngineOptions) -> None:
        self._numbers = count()
        self._described: WeakKeyDictionary[Request, str] = WeakKeyDictionary()
        self._sent: dict[Request, tuple[Remote, int]] = {}
        super().__init__(model, options)
        leaders = self._world.topology.leaders[1:]
        self._remotes = [Remote(self._world.links[rank], Leader.stats(self)) for rank in leaders]

    @property
    def busy(self) -> bool:
        return bool(self._owners or self._sent)

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Request:
        request = super().prepare(prompt, params)
        self._described[request] = describe(request, prompt, params)
        return request

    def submit(self, request: Request) -> None:
        """A replica's load is its requests, running or waiting."""
        self._watch.check()
        described = self._described.pop(request)
        remote = min(self._remotes, key=lambda remote: remote.load)
        if len(self._owners) <= remote.load:
            return super().submit(request)
        if not remote.requests:
            remote.heard = time.monotonic()
        number = next(self._numbers)
        remote.requests[number], self._sent[request] = request, (remote, number)
        remote.load += len(request.groups)
        return remote.link.send(f"[{number}, {described}]".encode())

    def abort(self, request: Request, error: PolyrailError | None = None) -> None:
        if request in self._sent:
            remote, number = self._forget(request)
            remote.link.send(f"[{number}, null]".encode())
        super().abort(request, error)

    def stats(self) -> Stats:
        self._listen()
        each = [super().stats(), *(remote.stats for remote in self._remotes)]
        return Stats(**{name: sum(vars(one)[name] for one in each) for name in vars(each[0])})

    def _step_everywhere(self) -> list[Request]:
        if self._sent and not self._owners and not any(one.news for one in self._remotes):
            wait_for_any((remote.link for remote in self._remotes), PATIENCE)
        served = super()._step_everywhere()
        for index, remote in enumerate(self._remotes, 1):
            remote.listen()
            while remote.news:
                news = remote.news.popleft()
                if request := remote.requests.get(news["number"]):  # or it was aborted
                    apply_news(request, news)
                    served.append(request)
                    if request.finished:
                        self._forget(request)
            if remote.requests and time.monotonic() - remote.heard > self.options.rank_timeout:
                self._watch.fail_as_hung(f"Replica {index}")
                self._watch.check()
        return list(dict.fromkeys(served))

    def _listen(self) -> None:
        if self._dismiss.alive:
            with suppress(OSError):  # the next step reports it
                for remote in self._remotes:
                    remote.listen()

    def _forget(self, request: Request) -> tuple[Remote, int]:
        remote, number = self._sent.pop(request)
        del remote.requests[number]
        remote.load -= len(request.groups)
        return remote, number

    def _open_requests(self) -> list[Request]:
        return [*super()._open_requests(), *self._sent]

    def _drop_all(self, reason: str) -> None:
        for request in list(self._sent):
            request.error = RequestError(reason)
            self._forget(request)
        super()._drop_all(reason)
