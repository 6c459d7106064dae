"""Pauses Python's garbage collector, which all threads share."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_COUNTING = threading.Lock()
_PAUSES: list[bool] = []
"""For each open pause, whether the collector was on before the first of them."""


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses may overlap, and the last to end turns it on again.

    Starting makes many objects and frees few, and each full pass over torch's takes 0.1 s.
    """
    with _COUNTING:
        _PAUSES.append(_PAUSES[0] if _PAUSES else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _COUNTING:
            if _PAUSES.pop() and not _PAUSES:
                gc.enable()
