"""Starts a run: in this process, as one of a launcher's ranks, or in local workers."""

import logging
import signal
from contextlib import closing
from dataclasses import asdict
from pkgutil import resolve_name
from typing import Any

import torch

from polyrail.core.distributed.job import run_launched
from polyrail.core.distributed.topology import SUPERVISOR, Topology
from polyrail.core.distributed.world import World
from polyrail.errors import DeviceError, PolyrailError, first_line
from polyrail.interrupts import STOP_SIGNALS, deferred_interrupt, terminate_as_interrupt
from polyrail.models.loading.loader import ModelSource
from polyrail.train.grpo.run import GrpoRun
from polyrail.train.output import OutputDir
from polyrail.train.parallel_context import ParallelContext, open_parallel_context
from polyrail.train.plan import check_model
from polyrail.train.run import Progress, Report, Run, no_progress
from polyrail.train.settings import Kind, Settings

ADVICE = "Give --resume to continue from the last checkpoint."


@terminate_as_interrupt()
def launch(kind: Kind, settings: Settings, progress: Progress = no_progress) -> Report | None:
    """Returns the run's report, or None on a launcher's ranks other than 0."""
    options = settings.engine
    topology = Topology.find(options)

    def train_here(world: World | None, _job: object = None) -> Report | None:
        with open_parallel_context(settings, topology, world and world.store) as ranks:
            return train(kind, settings, ranks, progress)

    if topology.ranks == 1:
        return train_here(None)
    if topology.rank > 0:
        logging.getLogger("polyrail").setLevel(logging.ERROR)  # Rank 0 gives the same warnings.
        run_launched(train_here, topology, options)
        return None
    if not topology.launched:
        check_model(ModelSource(settings.model, settings.hub), settings)  # before workers start
        # This process only supervises, so that no collective can keep it from ending the ranks.
        topology = Topology.local(options, SUPERVISOR)
    progress_name = f"{progress.__module__}:{progress.__qualname__}"
    job = {"kind": kind, "settings": asdict(settings), "progress": progress_name}
    with closing(World(topology, options)) as world:
        world.monitor.advice = ADVICE
        try:
            world.start(f"{__name__}:train_in_worker", job)
            return train_here(world) if topology.launched else _supervise(world)
        except BaseException as error:
            world.monitor.abort(error)


def train(
    kind: Kind, settings: Settings, ranks: ParallelContext, progress: Progress
) -> Report | None:
    """Runs this rank's part of the training. Only rank 0 returns a report."""
    with closing(OutputDir(settings)) as folder:
        try:
            new_run = GrpoRun if kind == "grpo" else Run
            with closing(new_run(kind, settings, ranks, folder, progress)) as run:
                return run.finish()
        except torch.OutOfMemoryError as error:
            raise DeviceError(
                f"{ranks.device.name} ran out of memory ({first_line(error)}). "
                "Lower micro_batch_tokens or max_length, or set recompute."
            ) from None


def train_in_worker(world: World, job: dict[str, Any]) -> None:
    """The entry point of a local worker."""
    logging.basicConfig(format="warning: %(message)s")
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))  # It may reach every process.
    settings = Settings(**job["settings"])
    try:
        with open_parallel_context(settings, world.topology, world.store) as ranks:
            report = train(job["kind"], settings, ranks, resolve_name(job["progress"]))
    except OSError as error:  # A full disk is no bug, and is reported as one process would.
        path = f"{error.filename}: " if error.filename else ""
        raise PolyrailError(f"{path}{error.strerror or error}.") from error
    finally:
        # If Ctrl-C ended this rank now, rank 0 would be killed while it publishes the result.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    world.gather(report and asdict(report))


def _supervise(world: World) -> Report:
    """Waits for the report. Ctrl-C is passed on to the ranks, which save before they exit."""
    with deferred_interrupt(STOP_SIGNALS) as caught:
        world.monitor.interrupts = caught
        return Report(**world.gather()[0])
