"""Runs the engine loop on a thread of its own, and hands its output to asyncio tasks."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from polyrail.core.api.arguments import naming_prompt
from polyrail.core.api.base import FORKED
from polyrail.core.engine.loading import Loop
from polyrail.core.engine.loop import CLOSED
from polyrail.core.outputs import Delta
from polyrail.core.requests.request import BaseRequest
from polyrail.errors import PolyrailError, first_line

IDLE_SECONDS = 0.25
"""An idle loop is stepped this often, since that is how a dead worker is noticed."""
MAX_DELTAS = 256
"""A reader that has fallen behind catches up in portions, and other tasks run between them."""

Deltas = list[tuple[int, Delta]]
"""Deltas, each with the index of its request among those that were submitted together."""


class Job:
    """Requests that were submitted together, and the task that waits for them."""

    def __init__(self, requests: list[BaseRequest], stream: bool) -> None:
        self.requests, self.stream = requests, stream
        self.unfinished = len(requests)
        self.deltas: deque[tuple[int, Delta]] = deque()
        self.error: PolyrailError | None = None
        self.event_loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        self.submitted_at = time.perf_counter()


class EngineThread:
    """The thread that steps the loop. Others send it commands, and it never waits for a reader."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.stats = loop.stats()
        """The statistics as of the last step."""
        self.on_token: Callable[[float, bool], None] = lambda seconds, first: None
        self.stopped: Future[PolyrailError | None] = Future()
        """Is done once the loop is closed. It holds the error that killed the engine, if any."""
        self.stopped.set_running_or_notify_cancel()  # so that a waiter cannot cancel it
        self._has_stopped = False
        self._fatal_error: BaseException | None = None
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: set[Job] = set()
        self._job_of: dict[BaseRequest, tuple[Job, int]] = {}
        self._served_at: dict[BaseRequest, float] = {}
        self._thread = threading.Thread(target=self._main, name="polyrail-engine", daemon=True)
        self._thread.start()

    def count_requests(self) -> tuple[int, int]:
        running = len(self._served_at)
        return running, max(0, len(self._job_of) - running)

    def check_health(self) -> None:
        if self._has_stopped:
            raise self._stopped_error()
        if not self._thread.is_alive():
            raise PolyrailError(FORKED)

    async def run(self, requests: list[BaseRequest], stream: bool) -> AsyncGenerator[Deltas, None]:
        """Unless `stream`, each output comes in one delta. Leaving early aborts the requests."""
        self._jobs.add(job := Job(requests, stream))
        try:
            # After the job is listed, so that either this check or `_main` sees the other.
            self.check_health()
            self._commands.put(partial(self._submit, job))
            while job.unfinished or job.deltas:
                if job.deltas:
                    yield [job.deltas.popleft() for _ in range(min(len(job.deltas), MAX_DELTAS))]
                    if job.deltas:
                        await asyncio.sleep(0)
                elif job.error is not None:
                    raise job.error
                else:
                    await job.changed.wait()
                    job.changed.clear()
        finally:
            self._jobs.discard(job)
            if job.unfinished:
                self._commands.put(partial(self._abort, job))

    async def between_steps(self, call: Callable[[], None]) -> None:
        """Runs `call` on the engine's thread. If it raises, so does this, but no step fails."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def command() -> None:
            try:
                call()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        self.check_health()
        self._commands.put(command)
        either: list[Future[Any]] = [done, self.stopped]
        waiting = list(map(asyncio.wrap_future, either))
        await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        if not done.done():
            raise self._stopped_error()
        await waiting[0]

    def stop(self, wait: bool = False) -> None:
        """Closes the loop after the step that is under way."""
        self._commands.put(None)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _main(self) -> None:
        try:
            while self._run_commands():
                self._step()
        except BaseException as error:
            self._fatal_error = error
        self._has_stopped = True
        for job in (jobs := self._jobs.copy()):
            job.error = job.error or self._stopped_error()
        _wake(jobs)
        self._job_of.clear()
        self._served_at.clear()
        try:
            self.loop.close()
        finally:
            self.stopped.set_result(self._stopped_error() if self._fatal_error else None)

    def _stopped_error(self) -> PolyrailError:
        """A new one each time, since an exception keeps every frame that it has passed."""
        if self._fatal_error is None:
            return PolyrailError(CLOSED)
        error = PolyrailError(f"The engine died: {first_line(self._fatal_error)}")
        error.__cause__ = self._fatal_error
        return error

    def _run_commands(self) -> bool:
        """Carries out the commands that have come. Returns False if one of them is to stop."""
        with suppress(Empty):
            command = self._commands.get(block=not self.loop.busy, timeout=IDLE_SECONDS)
            while command is not None:
                command()
                command = self._commands.get_nowait()
            return False
        return True

    def _step(self) -> None:
        served = self.loop.step()
        self.stats, now = self.loop.stats(), time.perf_counter()
        still_open = (request for request in served if request in self._job_of)
        _wake({job for request in still_open if (job := self._collect(request, now))})

    def _submit(self, job: Job) -> None:
        for index, request in enumerate(job.requests):
            self._job_of[request] = job, index
            self.loop.submit(request)

    def _abort(self, job: Job) -> None:
        for request in job.requests:
            self.loop.abort(request)
            self._forget(request)

    def _collect(self, request: BaseRequest, now: float) -> Job | None:
        """Takes what a step gave a request. Returns its job if that task should be woken."""
        job, index = self._job_of[request]
        before = self._served_at.get(request)
        self.on_token(now - (before or job.submitted_at), before is None)
        self._served_at[request] = now
        if finished := request.finished:
            self._forget(request)
        elif not job.stream:
            return None
        if request.error is not None:
            job.error = naming_prompt(request.error, index, len(job.requests))
            return job
        job.deltas.extend([(index, delta) for delta in request.take_deltas()])
        job.unfinished -= finished  # last, since a reader leaves when it sees 0 and no deltas
        return job

    def _forget(self, request: BaseRequest) -> None:
        self._job_of.pop(request, None)
        self._served_at.pop(request, None)


def _wake(jobs: Iterable[Job]) -> None:
    """One call for each event loop, however many requests the step served."""
    events = defaultdict(list)
    for job in jobs:
        events[job.event_loop].append(job.changed)
    for event_loop, its_events in events.items():
        with suppress(RuntimeError):  # the event loop is closed, so nobody waits
            event_loop.call_soon_threadsafe(_set_all, its_events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
