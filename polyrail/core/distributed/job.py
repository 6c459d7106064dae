"""A worker's side of `World.start`: it reads the job, joins, runs it and reports any error."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from torch._C._distributed_c10d import Store, TCPStore

from polyrail.core.distributed.topology import LOOPBACK, SUPERVISOR, Topology
from polyrail.core.distributed.world import JOB, JOINING, World, launcher_store
from polyrail.core.options import EngineOptions
from polyrail.errors import DeviceError, PolyrailError, first_line
from polyrail.gc_pause import gc_paused

EntryPoint = Callable[[World, Any], object]
"""A worker's function. It takes the joined world and the job that was given to `World.start`."""
PER_HOST_OPTIONS = ("threads", "device_ids", "kv_cache_memory", "num_blocks", "hub")
"""A launcher's ranks keep their own values of these options, and take the others from rank 0."""
EXIT_SECONDS = 3


def run_local(entry_point: str, rank: int, port: int) -> None:
    def load_and_run(world: World, job: Any) -> None:
        with gc_paused():
            function: EntryPoint = resolve_name(entry_point)
        function(world, job)

    if rank > 0:
        logging.getLogger("polyrail").setLevel(logging.ERROR)  # Rank 0 gives the same warnings.
    store = TCPStore(LOOPBACK, port, timeout=JOINING)
    record = json.loads(store.get(JOB))
    options = EngineOptions(**record["options"])
    _run(load_and_run, World(Topology.local(options, rank), options), store, record)


def run_launched(function: EntryPoint, topology: Topology, options: EngineOptions) -> None:
    """Runs one of a launcher's ranks other than 0. Returns when rank 0 closes its world."""
    store = launcher_store(topology)
    try:
        record = json.loads(store.get(JOB))
    except RuntimeError as error:
        raise DeviceError(f"Rank 0 did not start ({first_line(error)}). See its output.") from None
    own = {name: getattr(options, name) for name in PER_HOST_OPTIONS}
    options = EngineOptions(**record["options"] | own)
    topology = replace(topology, tp=options.tp, pp=options.pp, dp=options.dp)
    is_on_first_host = topology.rank == topology.local_rank
    if is_on_first_host and threading.current_thread() is threading.main_thread():
        # The launcher signals rank 0 too, which may need this rank to finish its work.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    _run(function, World(topology, options), store, record)


def _run(function: EntryPoint, world: World, store: Store, record: dict[str, Any]) -> None:
    world.join(store, record["monitor_rank"])
    with closing(world), closing(Lifeline(world)) as lifeline:
        try:
            function(world, record["job"])
        except Exception as error:
            lifeline.report(error)
        else:
            lifeline.wait()


class Lifeline:
    """Ends this process when the monitor ends the job or dies, even if the process is blocked."""

    def __init__(self, world: World) -> None:
        assert world.lifeline is not None
        self._world, self._link = world, world.lifeline
        self._failure: str | None = "Rank 0 died, or its host cannot be reached."
        self._job_ended, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._listen, name="polyrail-lifeline", daemon=True).start()

    def report(self, error: Exception) -> None:
        """Sends the error to the monitor. Raises the job's first failure, if the job failed."""
        expected = isinstance(error, PolyrailError)
        message = str(error) if expected else f"{type(error).__name__}: {first_line(error)}"
        self._link.send(json.dumps({"message": message, "expected": expected}).encode())
        if failure := self._failure if self._job_ended.wait(EXIT_SECONDS) else message:
            raise DeviceError(failure) from error

    def wait(self) -> None:
        """Waits for the end of the job, since the monitor takes an earlier exit for a failure."""
        self._job_ended.wait()
        if self._failure:
            raise DeviceError(self._failure)

    def close(self) -> None:
        self._closed.set()

    def _listen(self) -> None:
        with suppress(OSError):
            self._failure = json.loads(self._link.receive())
        self._job_ended.set()
        if self._world.monitor_rank == SUPERVISOR:
            os.kill(os.getpid(), signal.SIGINT)  # The ranks get the time to save their state.
            return
        self._world.monitor.sound_alarms()
        if not self._closed.wait(EXIT_SECONDS):
            if self._failure:
                rank = self._world.topology.rank
                print(f"Rank {rank} stops. {self._failure}", file=sys.stderr, flush=True)
            os._exit(int(bool(self._failure)))
