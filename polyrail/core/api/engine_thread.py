"""Steps a loop on a thread of its own, and hands what comes out to asyncio tasks."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from polyrail.core.api.arguments import naming_prompt
from polyrail.core.loop import Loop
from polyrail.core.outputs import Delta
from polyrail.core.request import Request
from polyrail.errors import PolyrailError, first_line

IDLE_SECONDS = 0.25
"""An idle loop is stepped this often, since that is how it tells of a dead worker."""
MOST_NEWS = 256
"""A reader that has fallen behind catches up in portions, and other tasks run between them."""

News = list[tuple[int, Delta]]
"""Deltas, each with the place of its request among those that were submitted together."""


class Job:
    """Requests that were submitted together, and the task that waits for them."""

    def __init__(self, requests: list[Request], streamed: bool) -> None:
        self.requests, self.streamed = requests, streamed
        self.unfinished = len(requests)
        self.news: deque[tuple[int, Delta]] = deque()
        self.error: PolyrailError | None = None
        self.event_loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        self.submitted_at = time.perf_counter()


class Driver:
    """Only its thread touches the loop, but for `prepare`. It never waits for a reader."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.stats = loop.stats()
        """As of the last step."""
        self.on_token: Callable[[float, bool], None] = lambda seconds, first: None
        """Is told how long a request waited for each step that served it."""
        self.stopped: Future[PolyrailError | None] = Future()
        """Is done once the loop is closed. It holds the error that killed the engine, if any."""
        self.stopped.set_running_or_notify_cancel()  # so that a waiter cannot cancel it
        self._over = False
        self._killer: BaseException | None = None
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: set[Job] = set()
        self._places: dict[Request, tuple[Job, int]] = {}
        self._served_at: dict[Request, float] = {}
        self._thread = threading.Thread(target=self._work, name="polyrail-engine", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        """The requests that have had a token."""
        return len(self._served_at)

    @property
    def waiting(self) -> int:
        return max(0, len(self._places) - self.running)

    def check(self) -> None:
        if self._over:
            raise self._refusal()
        if not self._thread.is_alive():
            raise PolyrailError("An engine does not survive a fork. Make one in this process.")

    async def run(self, requests: list[Request], streamed: bool) -> AsyncGenerator[News, None]:
        """Unless `streamed`, each output comes in one delta. Leaving early aborts the requests."""
        self._jobs.add(job := Job(requests, streamed))
        try:
            self.check()  # once the job is listed, so that either this or `_work` sees the other
            self._orders.put(partial(self._submit, job))
            while job.unfinished or job.news:
                if job.news:
                    yield [job.news.popleft() for _ in range(min(len(job.news), MOST_NEWS))]
                    if job.news:
                        await asyncio.sleep(0)
                elif job.error is not None:
                    raise job.error
                else:
                    await job.changed.wait()
                    job.changed.clear()
        finally:
            self._jobs.discard(job)
            if job.unfinished:
                self._orders.put(partial(self._abort, job))

    def stop(self, wait: bool = False) -> None:
        """Closes the loop after the step that is under way."""
        self._orders.put(None)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self) -> None:
        try:
            while self._obey():
                self._turn()
        except BaseException as error:
            self._killer = error
        self._over = True
        for job in (jobs := self._jobs.copy()):
            job.error = job.error or self._refusal()
        _wake(jobs)
        self._places.clear()
        self._served_at.clear()
        try:
            self.loop.close()
        finally:
            self.stopped.set_result(self._refusal() if self._killer else None)

    def _refusal(self) -> PolyrailError:
        """A new one each time, since an exception keeps every frame that it has passed."""
        if self._killer is None:
            return PolyrailError("The engine is closed. Make a new one.")
        error = PolyrailError(f"The engine died: {first_line(self._killer)}")
        error.__cause__ = self._killer
        return error

    def _obey(self) -> bool:
        """Carries out the orders that have come. False if one is to stop."""
        with suppress(Empty):
            order = self._orders.get(block=not self.loop.busy, timeout=IDLE_SECONDS)
            while order is not None:
                order()
                order = self._orders.get_nowait()
            return False
        return True

    def _turn(self) -> None:
        served = self.loop.step()
        self.stats, now = self.loop.stats(), time.perf_counter()
        open_still = (request for request in served if request in self._places)
        _wake({job for request in open_still if (job := self._collect(request, now))})

    def _submit(self, job: Job) -> None:
        for place, request in enumerate(job.requests):
            self._places[request] = job, place
            self.loop.submit(request)

    def _abort(self, job: Job) -> None:
        for request in job.requests:
            self.loop.abort(request)
            self._forget(request)

    def _collect(self, request: Request, now: float) -> Job | None:
        """Takes what a step gave a request. Returns its job if that has something to hear."""
        job, place = self._places[request]
        before = self._served_at.get(request)
        self.on_token(now - (before or job.submitted_at), before is None)
        self._served_at[request] = now
        if finished := request.finished:
            self._forget(request)
        elif not job.streamed:
            return None
        try:
            with naming_prompt(place, len(job.requests)):
                if request.error is not None:
                    raise request.error
        except PolyrailError as error:
            job.error = error
            return job
        job.news.extend([(place, delta) for delta in request.take_deltas()])
        job.unfinished -= finished  # last, since a reader leaves when it sees 0 and no news
        return job

    def _forget(self, request: Request) -> None:
        self._places.pop(request, None)
        self._served_at.pop(request, None)


def _wake(jobs: Iterable[Job]) -> None:
    """One call for each event loop, however many requests the step served."""
    events = defaultdict(list)
    for job in jobs:
        events[job.event_loop].append(job.changed)
    for event_loop, its_events in events.items():
        with suppress(RuntimeError):  # it has been closed, and nobody waits
            event_loop.call_soon_threadsafe(_set_all, its_events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
