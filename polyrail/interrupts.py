"""Defers Ctrl-C while the engine updates its state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import signal
else:  # `signal` wraps the same calls in enum lookups, which cost 1% of a small model's step
    import _signal as signal


@contextmanager
def deferred_interrupt() -> Iterator[list[Any]]:
    """Holds Ctrl-C back until the block ends, so that it cannot leave bookkeeping half done.

    Yields a list that collects the deferred signals, so that the block can end early.
    """
    caught: list[Any] = []
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield caught
        return
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield caught
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
