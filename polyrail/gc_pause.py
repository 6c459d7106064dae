"""Pauses Python's garbage collector, which all threads share."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.Lock()
_PAUSES: list[bool] = []
"""For each open pause, whether the collector was on before the first of them."""


@contextmanager
def gc_paused() -> Iterator[None]:
    """Disable the garbage collector. Pauses may overlap, and the last to end restores it.

    Start-up creates many objects and frees few, and once torch is imported each full collection
    takes 0.1 s.
    """
    with _LOCK:
        _PAUSES.append(_PAUSES[0] if _PAUSES else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _LOCK:
            if _PAUSES.pop() and not _PAUSES:
                gc.enable()
