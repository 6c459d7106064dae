"""Runs a stream of requests together, and gives their results back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from polyrail import PolyrailError, RequestError

if TYPE_CHECKING:
    from polyrail import Engine
    from polyrail.core.requests.request import BaseRequest

Item = TypeVar("Item")
Outcome = Any
"""A request's result, or the `PolyrailError` that it failed with."""

LOOKAHEAD = 16
"""How many batches may finish behind one long answer before new requests wait for it."""


def in_order(
    engine: "Engine", items: Iterable[Item], prepare: Callable[[Item], "BaseRequest"], at_once: int
) -> Iterator[tuple[Item, Outcome]]:
    """Keeps `at_once` requests running. Only a bounded window of `items` is ever held."""
    window: deque[tuple[Item, BaseRequest | RequestError]] = deque()
    running: set[BaseRequest] = set()

    def requests() -> Iterator["BaseRequest | None"]:
        for item in items:
            try:
                request = prepare(item)
            except RequestError as error:
                window.append((item, error))
            else:
                window.append((item, request))
                running.add(request)
                yield request
            while len(running) >= at_once or len(window) >= LOOKAHEAD * at_once:
                yield None

    def completed() -> Iterator[tuple[Item, Outcome]]:
        while window and window[0][1] not in running:
            item, request = window.popleft()
            yield item, request if isinstance(request, RequestError) else _outcome(request)

    for served in engine.run(requests()):
        running.difference_update(request for request in served if request.finished)
        yield from completed()
    yield from completed()


def _outcome(request: "BaseRequest") -> Outcome:
    try:
        return request.result()
    except PolyrailError as error:
        return error
