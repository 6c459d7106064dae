"""Runs a stream of requests together, and gives their results back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from polyrail import PolyrailError

if TYPE_CHECKING:
    from polyrail import Engine
    from polyrail.core.requests.request import BaseRequest

Item = TypeVar("Item")
Outcome = Any
"""An item's result, or the `PolyrailError` that it failed with."""

LOOKAHEAD = 16
"""How many batches may finish behind one long answer before new requests wait for it."""


class Work(NamedTuple):
    requests: Sequence["BaseRequest"]
    result: Callable[[], Any]
    """Is called once all the requests have succeeded."""


def in_order(
    engine: "Engine", items: Iterable[Item], prepare: Callable[[Item], Work], at_once: int
) -> Iterator[tuple[Item, Outcome]]:
    """Keeps `at_once` requests running. Only a bounded window of `items` is ever held."""
    window: deque[tuple[Item, Work | PolyrailError]] = deque()
    running: set[BaseRequest] = set()

    def requests() -> Iterator["BaseRequest | None"]:
        for item in items:
            try:
                work = prepare(item)
            except PolyrailError as error:
                engine.check_health()
                window.append((item, error))
            else:
                window.append((item, work))
                running.update(work.requests)
                yield from work.requests
            while len(running) >= at_once or len(window) >= LOOKAHEAD * at_once:
                yield None

    def completed() -> Iterator[tuple[Item, Outcome]]:
        while window:
            item, work = window[0]
            if isinstance(work, Work) and not running.isdisjoint(work.requests):
                return
            window.popleft()
            yield item, _outcome(work) if isinstance(work, Work) else work

    for served in engine.run(requests()):
        running.difference_update(request for request in served if request.finished)
        yield from completed()
    yield from completed()


def _outcome(work: Work) -> Outcome:
    try:
        return next((one.error for one in work.requests if one.error), None) or work.result()
    except PolyrailError as error:
        return error
