"""Defers Ctrl-C while the engine updates its state."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import signal
else:  # `signal` wraps the same calls in enum lookups, which cost 1% of a small model's step
    import _signal as signal


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(KeyboardInterrupt):
    """SIGTERM, where it is treated as Ctrl-C."""


@contextmanager
def deferred_interrupt(numbers: Sequence[int] = (signal.SIGINT,)) -> Iterator[list[Any]]:
    """Holds Ctrl-C back until the block ends, so that it cannot leave bookkeeping half done.

    Yields a list that collects the deferred signals, so that the block can end early.
    """
    caught: list[Any] = []
    handlers: dict[int, Any] = {}
    for number in numbers if threading.current_thread() is threading.main_thread() else ():
        if callable(signal.getsignal(number)):
            handlers[number] = signal.signal(number, lambda *arguments: caught.append(arguments))
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            handlers[caught[0][0]](*caught[0])


@contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    """Makes SIGTERM, which schedulers send before they kill a job, raise `Terminated`."""

    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
