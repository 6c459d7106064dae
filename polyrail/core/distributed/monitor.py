"""Starts the local workers, watches all ranks, and records the first failure.

The monitor runs in rank 0, or in a supervisor that is no rank itself. Each other process keeps a
connection to it, its lifeline, which carries at most one JSON message each way: the worker's
error, and the monitor's failure (null if the job has ended normally).
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from polyrail.core.distributed.link import Link
from polyrail.errors import DeviceError, PolyrailError, first_line

TICK = 0.1


class WorkerMonitor:
    def __init__(self, timeout: float, is_supervisor: bool) -> None:
        self.failure: PolyrailError | None = None
        self.advice = "The engine has stopped: make a new one."
        """Ends the message of a failure."""
        self.step: object | None = None
        """Rank 0 puts a new object here for each step that is to be timed, and None after it."""
        self.lifelines: dict[int, Link] = {}
        self.alarms: list[Callable[[], None]] = []
        """Callbacks that unblock this process when the job ends, by aborting its connections."""
        self.interrupts: list[object] = []
        """Once this list is not empty, the local workers are sent SIGINT."""
        self._timeout, self._is_supervisor = timeout, is_supervisor
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, workers: dict[int, list[str]]) -> None:
        """Starts watching. `workers` has the arguments of each rank to start on this host."""
        self._thread = threading.Thread(
            target=self._run, args=[workers], name="polyrail-watch", daemon=True
        )
        self._thread.start()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.with_traceback(None)

    def fail(self, cause: str | PolyrailError) -> None:
        """Ends the job. Only the first cause is kept, since later ones follow from it."""
        failure = DeviceError(f"{cause} {self.advice}") if isinstance(cause, str) else cause
        with self._lock:
            if not self._ended.is_set():
                self.failure = failure
                self._ended.set()

    def fail_as_hung(self, who: str) -> None:
        self.fail(f"{who} hangs: a step has taken over {self._timeout:g} s (rank_timeout).")

    def abort(self, error: BaseException) -> NoReturn:
        """Ends the job after an error in this process. Raises it, or the failure that caused it."""
        if isinstance(error, Exception) and not isinstance(error, PolyrailError) and self._thread:
            self._ended.wait(10 * TICK)  # A collective usually fails because another rank died.
            if self.failure is not None:
                raise self.failure from error
        self.fail(f"Rank 0 was stopped by {type(error).__name__} ({first_line(error)}).")
        raise error

    def sound_alarms(self) -> None:
        for alarm in self.alarms:
            with suppress(Exception):
                alarm()

    def close(self) -> None:
        with self._lock:
            self._ended.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, workers: dict[int, list[str]]) -> None:
        # Linux signals a worker when the thread that started it ends, so this thread starts them.
        try:
            for rank, arguments in workers.items():
                self._workers[rank] = _start_worker(arguments, self._is_supervisor)
            self._watch()
        except Exception as error:
            self.fail(f"Cannot run the workers ({first_line(error)}).")
        finally:
            self._stop_workers()

    def _watch(self) -> None:
        step, ticks = None, 0  # A clock would keep running while the user suspends the job.
        while not self._ended.wait(TICK):
            for worker in self._workers.values() if self.interrupts else ():
                worker.send_signal(signal.SIGINT)
            if cause := self._find_failure():
                self.fail(cause)
            ticks = ticks + 1 if step is self.step is not None else 0
            step = self.step
            if ticks * TICK > self._timeout:
                self.fail_as_hung("A rank")

    def _find_failure(self) -> str | PolyrailError | None:
        """A rank that died without a report comes first: it probably caused the others' errors."""
        gone = [rank for rank, worker in self._workers.items() if worker.poll() is not None]
        gone += [rank for rank, lifeline in self.lifelines.items() if lifeline.has_message()]
        if not gone:
            return None
        reports = {rank: self._read_report(rank) for rank in sorted(set(gone))}
        rank = min(reports, key=lambda rank: bool(reports[rank]))
        if report := reports[rank]:
            if self._is_supervisor and report["expected"]:
                return PolyrailError(report["message"])  # as one process alone would give it
            return f"Rank {rank} failed: {report['message'].removesuffix('.')}."
        if rank not in self._workers:
            return f"Rank {rank} died, or its host cannot be reached."
        status = self._workers[rank].wait()
        if status >= 0:
            return f"Rank {rank} died with the exit status {status}."
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return f"Rank {rank} died of signal {-status} ({signal.strsignal(-status)}){hint}."

    def _read_report(self, rank: int) -> Any:
        with suppress(KeyError, OSError):
            return json.loads(self.lifelines[rank].receive())

    def _stop_workers(self) -> None:
        for worker in self._workers.values():
            worker.kill()  # It has nothing left to save, and it may be hung.
        for lifeline in self.lifelines.values():
            lifeline.send(json.dumps(self.failure and str(self.failure)).encode())
        self.sound_alarms()
        for worker in self._workers.values():
            worker.wait()


def _start_worker(arguments: list[str], supervised: bool) -> subprocess.Popen[bytes]:
    """Starts a fresh interpreter with the user's import path. It never runs the user's script."""
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)  # noqa: PTH100
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.worker", *arguments],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        stdout=2,  # stdout is for results
        # Rank 0 handles Ctrl-C and Ctrl-Z for its workers. Suspending a supervisor would stop
        # nothing, so its ranks stay in the terminal's process group.
        start_new_session=not supervised,
    )
