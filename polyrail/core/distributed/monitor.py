"""Rank 0's eye on the others: it starts the local ones, and gives the engine up if any fails.

Each rank keeps a lifeline to rank 0. It carries one message at most, before it ends.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from polyrail.core.distributed.link import Link
from polyrail.errors import DeviceError, PolyrailError, first_line

TICK = 0.1
GOODBYE = b"goodbye"
CURE = "The engine has stopped: make a new one."


class WorkerMonitor:
    def __init__(self, timeout: float) -> None:
        self.failure: PolyrailError | None = None
        self.step: object | None = None
        """Stands for the step that rank 0 is in. Nothing is timed between steps."""
        self.lifelines: dict[int, Link] = {}
        self.alarms: list[Callable[[], None]] = []
        """They free this rank from whatever it waits in."""
        self._timeout = timeout
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._over, self._deciding = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, workers: dict[int, list[str]]) -> None:
        """Takes the arguments of each worker that is to be started here."""
        self._thread = threading.Thread(
            target=self._run, args=[workers], name="polyrail-watch", daemon=True
        )
        self._thread.start()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.with_traceback(None)

    def fail(self, cause: str) -> None:
        """The first cause stands."""
        with self._deciding:
            if not self._over.is_set():
                self.failure = DeviceError(f"{cause} {CURE}")
                self._over.set()

    def fail_as_hung(self, who: str) -> None:
        self.fail(f"{who} hangs: a step has taken over {self._timeout:g} s (rank_timeout).")

    def explain(self, error: BaseException) -> BaseException:
        """Gives the engine up after an error here, and says what to raise in its place."""
        if isinstance(error, Exception) and not isinstance(error, PolyrailError) and self._thread:
            self._over.wait(10 * TICK)  # a broken collective is only the sign of another's death
            if self.failure is not None:
                return self.failure
        self.fail(f"Rank 0 was stopped by {type(error).__name__} ({first_line(error)}).")
        return error

    def sound_alarms(self) -> None:
        for alarm in self.alarms:
            with suppress(Exception):
                alarm()

    def close(self) -> None:
        with self._deciding:
            self._over.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, workers: dict[int, list[str]]) -> None:
        # Linux ends a worker with the thread that started it, so that must be this one.
        try:
            for rank, arguments in workers.items():
                self._workers[rank] = _start_worker(arguments)
            self._look_on()
        except Exception as error:
            self.fail(f"Cannot run the workers ({first_line(error)}).")
        finally:
            self._dismiss()

    def _look_on(self) -> None:
        step, ticks = None, 0  # not the clock, which runs on while the user suspends the job
        while not self._over.wait(TICK):
            if cause := self._death():
                self.fail(cause)
            ticks = ticks + 1 if step is self.step is not None else 0
            step = self.step
            if ticks * TICK > self._timeout:
                self.fail_as_hung("A rank")

    def _death(self) -> str | None:
        """One that had no time for last words goes first, as the likely cause of the others."""
        gone = [rank for rank, worker in self._workers.items() if worker.poll() is not None]
        gone += [rank for rank, lifeline in self.lifelines.items() if lifeline.has_message()]
        if not gone:
            return None
        words = {rank: self._last_words(rank) for rank in sorted(set(gone))}
        rank = min(words, key=lambda rank: bool(words[rank]))
        if words[rank]:
            return f"Rank {rank} failed: {words[rank].removesuffix('.')}."
        if rank not in self._workers:
            return f"Rank {rank} died, or its host cannot be reached."
        status = self._workers[rank].wait()
        if status >= 0:
            return f"Rank {rank} died with the exit status {status}."
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return f"Rank {rank} died of signal {-status} ({signal.strsignal(-status)}){hint}."

    def _last_words(self, rank: int) -> str:
        with suppress(KeyError, OSError):
            return self.lifelines[rank].receive().decode()
        return ""

    def _dismiss(self) -> None:
        for worker in self._workers.values():
            worker.kill()  # it holds nothing worth saving, and may be hung
        for lifeline in self.lifelines.values():
            lifeline.send(GOODBYE if self.failure is None else str(self.failure).encode())
        self.sound_alarms()
        for worker in self._workers.values():
            worker.wait()


def _start_worker(arguments: list[str]) -> subprocess.Popen[bytes]:
    """A fresh interpreter, which never imports the user's script, with the user's import path."""
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)  # noqa: PTH100
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.worker", str(os.getpid()), *arguments],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        stdout=2,  # stdout is for results
        start_new_session=True,  # Ctrl-C is for rank 0 to handle
    )
