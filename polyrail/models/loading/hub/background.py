"""Runs a hub client's blocking calls in threads that the process need not wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

TIMEOUT = 6.0
"""Seconds to wait for a hub's first answer."""
TIMEOUT_IF_CACHED = 2.0


def run_in_background(call: Callable[[], T]) -> Future[T]:
    # A ThreadPoolExecutor joins its threads at exit, so Ctrl-C would wait for whole downloads.
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def with_timeout(request: Callable[[], T], has_cached_copy: bool) -> T:
    """Limits a request's total time.

    The clients' own timeouts leave out the DNS lookup, and start again for each address of a host.
    """
    seconds = TIMEOUT_IF_CACHED if has_cached_copy else TIMEOUT
    future = run_in_background(request)
    if not wait([future], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} s")
    return future.result()
