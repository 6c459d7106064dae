"""Runs a stream of requests together, and gives their results back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from polyrail.core.outputs import RequestOutput
from polyrail.errors import PolyrailError, RequestError

if TYPE_CHECKING:
    from polyrail.core.loop import Loop
    from polyrail.core.request import Request

Item = TypeVar("Item")
Outcome = RequestOutput | PolyrailError

LOOKAHEAD = 16
"""How many batches may finish behind one long answer before new requests wait for it."""


def in_order(
    loop: "Loop", items: Iterable[Item], prepare: Callable[[Item], "Request"], at_once: int
) -> Iterator[tuple[Item, Outcome]]:
    """Keeps `at_once` requests running. Only a bounded window of `items` is ever held."""
    window: deque[tuple[Item, Request | RequestError]] = deque()
    running: set[Request] = set()

    def settled() -> Iterator[tuple[Item, Outcome]]:
        while window and window[0][1] not in running:
            item, request = window.popleft()
            yield item, request if isinstance(request, RequestError) else _outcome(request)

    def step() -> None:
        running.difference_update(request for request in loop.step() if request.finished)

    for item in items:
        try:
            request = prepare(item)
        except RequestError as error:
            window.append((item, error))
        else:
            loop.submit(request)
            running.add(request)
            window.append((item, request))
        yield from settled()
        while len(running) >= at_once or len(window) >= LOOKAHEAD * at_once:
            step()
            yield from settled()
    while window:
        step()
        yield from settled()


def _outcome(request: "Request") -> Outcome:
    try:
        return request.result()
    except PolyrailError as error:
        return error
