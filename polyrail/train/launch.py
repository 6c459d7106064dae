"""Starts a run: in this process, as one of a launcher's ranks, or in ranks of its own."""

import logging
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.queues import SimpleQueue
from typing import Any

from torch import multiprocessing
from torch.multiprocessing.spawn import ProcessException, start_processes

from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import launchers_store, local_store, new_local_store
from polyrail.errors import DeviceError, PolyrailError
from polyrail.interrupts import deferred_interrupt
from polyrail.models.loading.loader import ModelSource
from polyrail.train.plan import check_model
from polyrail.train.ranks import joined
from polyrail.train.run import Progress, Report, no_progress, train
from polyrail.train.settings import Kind, Settings

TICK = 0.2

Job = tuple[Kind, Settings, Progress]


def launch(kind: Kind, settings: Settings, progress: Progress = no_progress) -> Report | None:
    """A launcher's ranks after the first have nothing to report."""
    topology, job = Topology.find(settings.engine), (kind, settings, progress)
    if topology.ranks > 1 and not topology.launched:
        check_model(ModelSource(settings.model, settings.hub), settings)  # before ranks start
        return _supervise(job, topology.ranks)
    return _run(job, topology, launchers_store(topology) if topology.launched else None)


def _run(job: Job, topology: Topology, store: Any) -> Report | None:
    kind, settings, progress = job
    if topology.rank > 0:
        logging.getLogger("polyrail").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    with joined(settings, topology, store) as ranks:
        return train(kind, settings, ranks, progress)


def _supervise(job: Job, count: int) -> Report:
    """This process only watches, so that no collective can keep it from ending the others."""
    _store, port = new_local_store()
    outcomes = multiprocessing.get_context("spawn").SimpleQueue()
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    failure = None
    with deferred_interrupt() as caught:
        ranks = start_processes(_rank, (job, port, outcomes), count, join=False)
        try:
            while not ranks.join(TICK):
                for pid in ranks.pids() if caught else ():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGINT)
        except ProcessException as error:
            failure = error
    # The first error is the cause. Other ranks then fail only because that one has gone.
    outcome = None if outcomes.empty() else outcomes.get()
    if isinstance(outcome, Report):
        return outcome
    if outcome is None and failure is None:
        raise KeyboardInterrupt
    raise outcome or DeviceError(
        f"A rank failed ({str(failure).strip().splitlines()[-1]}). "
        "Give --resume to go on from the last checkpoint."
    )


def _rank(rank: int, job: Job, port: int, outcomes: "SimpleQueue[object]") -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # it also comes if the parent dies
    os.dup2(2, 1)  # stdout is for results, and some backends chatter
    logging.basicConfig(format="warning: %(message)s")
    try:
        if report := _run(job, Topology.local(job[1].engine, rank), local_store(port)):
            outcomes.put(report)
    except (PolyrailError, OSError) as error:
        outcomes.put(error)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
