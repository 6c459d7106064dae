"""Data parallelism: rank 0 runs one replica, and routes each request to the least loaded of all.

Every replica is a whole engine loop, so only prompts go out and only tokens come back.
"""

import json
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from weakref import WeakKeyDictionary

from polyrail.core.distributed.link import Link
from polyrail.core.distributed.world import World
from polyrail.core.engine.loop import EngineLoop
from polyrail.core.engine.relay import Update, apply_update, serialize_pooling, serialize_request
from polyrail.core.execution.adapters import AdapterChange
from polyrail.core.execution.weight_update import WeightUpdate
from polyrail.core.outputs import Stats
from polyrail.core.params import SamplingParams
from polyrail.core.requests.builder import Prompt
from polyrail.core.requests.pooling import PoolingRequest
from polyrail.core.requests.request import BaseRequest, Request
from polyrail.core.requests.tasks import Tasks
from polyrail.errors import PolyrailError, RequestError

POLL_SECONDS = 0.02
"""A step that waits for another replica returns after this long, so that new requests get in."""


@dataclass(eq=False)
class RemoteReplica:
    link: Link
    stats: Stats
    requests: dict[int, BaseRequest] = field(default_factory=dict)
    num_groups: int = 0
    updates: deque[Update] = field(default_factory=deque)
    last_heard: float = 0

    def receive(self) -> None:
        while self.link.has_message():
            report = json.loads(self.link.receive())
            self.stats = Stats(**report["stats"])
            self.updates += report["updates"]
            self.last_heard = time.monotonic()


class DataParallelRouter:
    """Stands in for an `EngineLoop`, so the engines step it as they would a single replica."""

    def __init__(self, local: EngineLoop, world: World) -> None:
        self.local, self._monitor = local, world.monitor
        self.info, self.tokenizer, self.defaults = local.info, local.tokenizer, local.defaults
        self.max_length, self.check_health = local.max_length, local.check_health
        self.adapters, self.change_adapters = local.adapters, local.change_adapters
        self.executor, self.update_weights = local.executor, local.update_weights
        leaders = world.topology.leaders[1:]
        self._remotes = [RemoteReplica(world.links[rank], local.stats()) for rank in leaders]
        local.tell_replicas = partial(_send_to_all, [remote.link for remote in self._remotes])
        self._request_ids = count()
        self._serialized: WeakKeyDictionary[BaseRequest, str] = WeakKeyDictionary()
        self._sent: dict[BaseRequest, tuple[RemoteReplica, int]] = {}

    @property
    def busy(self) -> bool:
        return self.local.busy or bool(self._sent)

    @property
    def tasks(self) -> Tasks:
        return self.local.tasks

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Request:
        request = self.local.prepare(prompt, params)
        self._serialized[request] = serialize_request(request, prompt, params)
        return request

    def submit(self, request: BaseRequest) -> None:
        self.check_health()
        serialized = self._serialized.pop(request, None)
        remote = min(self._remotes, key=lambda remote: remote.num_groups)
        if self.local.num_groups <= remote.num_groups:
            self.local.submit(request)
            return
        if not remote.requests:
            remote.last_heard = time.monotonic()
        request_id = next(self._request_ids)
        remote.requests[request_id], self._sent[request] = request, (remote, request_id)
        remote.num_groups += len(request.groups)
        if isinstance(request, PoolingRequest):
            serialized = serialize_pooling(request)
        remote.link.send(f"[{request_id}, {serialized}]".encode())

    def abort(self, request: BaseRequest) -> None:
        if request in self._sent:
            remote, request_id = self._forget(request)
            remote.link.send(f"[{request_id}, null]".encode())
        self.local.abort(request)

    def step(self) -> list[BaseRequest]:
        try:
            if self._sent and not self.local.busy and not any(r.updates for r in self._remotes):
                wait([remote.link.fileno() for remote in self._remotes], POLL_SECONDS)
            served = self.local.step()
            with self.local.executor.stepping():
                return list(dict.fromkeys(served + self._apply_updates()))
        except BaseException:
            self._fail_remote(self._monitor.failure or RequestError("A step was interrupted."))
            raise

    def stats(self) -> Stats:
        with suppress(OSError, PolyrailError):  # the next step reports it
            self.check_health()
            for remote in self._remotes:
                remote.receive()
        each = [self.local.stats(), *(remote.stats for remote in self._remotes)]
        return Stats(**{name: sum(vars(one)[name] for one in each) for name in vars(each[0])})

    def close(self) -> None:
        self._fail_remote(RequestError("The engine was closed."))
        self.local.close()

    def _apply_updates(self) -> list[BaseRequest]:
        served, timeout = [], self.info.options.rank_timeout
        for index, remote in enumerate(self._remotes, 1):
            remote.receive()
            while remote.updates:
                update = remote.updates.popleft()
                if request := remote.requests.get(update["id"]):  # or it was aborted
                    apply_update(request, update)
                    served.append(request)
                    if request.finished:
                        self._forget(request)
            if remote.requests and time.monotonic() - remote.last_heard > timeout:
                self._monitor.fail_as_hung(f"Replica {index}")
                self._monitor.check()
        return served

    def _forget(self, request: BaseRequest) -> tuple[RemoteReplica, int]:
        remote, request_id = self._sent.pop(request)
        request.adapter = None
        del remote.requests[request_id]
        remote.num_groups -= len(request.groups)
        return remote, request_id

    def _fail_remote(self, error: PolyrailError) -> None:
        for request in list(self._sent):
            request.error = error
            self._forget(request)


def _send_to_all(links: list[Link], change: AdapterChange | WeightUpdate) -> None:
    message = change.to_bytes()
    for link in links:
        link.send(message)
