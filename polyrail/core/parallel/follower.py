"""The life of every rank but 0: join, load, and do as told until rank 0 lets go."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch

from polyrail.core.distributed.link import Link
from polyrail.core.distributed.monitor import GOODBYE
from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import World, launchers_store, local_store
from polyrail.core.options import EngineOptions
from polyrail.core.parallel import relay
from polyrail.core.parallel.leader import ORDER
from polyrail.core.parallel.replica import Replica
from polyrail.core.parallel.stage import Stage
from polyrail.core.runner import allocate_caches
from polyrail.errors import DeviceError, OptionError, PolyrailError, first_line
from polyrail.models.loading.loader import ModelSource

OWN_OPTIONS = ("threads", "device_ids", "kv_cache_memory", "num_blocks", "hub")
"""Each host of a launch keeps these. The rest are rank 0's."""
LAST_SECONDS = 3


def follow_parent(rank: int, port: int) -> None:
    store = local_store(port)
    order = json.loads(store.get(ORDER))
    options = EngineOptions(**order["options"])
    with suppress(PolyrailError):  # rank 0 reports it
        _follow(order["folder"], order, options, Topology.local(options, rank), store)


def follow_launched(model: str, options: EngineOptions, topology: Topology) -> NoReturn:
    store = launchers_store(topology)
    try:
        order = json.loads(store.get(ORDER))
    except RuntimeError as error:
        raise DeviceError(f"Rank 0 did not start ({first_line(error)}). See its output.") from None
    own = {name: getattr(options, name) for name in OWN_OPTIONS}
    options = EngineOptions(**order["options"] | own)
    topology = replace(topology, tp=options.tp, pp=options.pp, dp=options.dp)
    if (
        topology.rank == topology.local_rank
        and threading.current_thread() is threading.main_thread()
    ):
        # The launcher signals rank 0 too, which may want to finish its requests first.
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, signal.SIG_IGN)
    _follow(model, order, options, topology, store)
    sys.exit(0)


def _follow(model: str, order: Any, options: EngineOptions, topology: Topology, store: Any) -> None:
    """Returns once rank 0 has said goodbye."""
    world = World(topology, options)
    world.join(store)
    assert world.lifeline is not None
    lifeline = Lifeline(world.lifeline, topology.rank, world.monitor.sound_alarms)
    try:
        source = ModelSource(model, options.hub, options.model_format, options.lora)
        if json.dumps(source.config.values) != json.dumps(order["config"]):
            raise OptionError(f"{model} is not the model that rank 0 has. Give all ranks the same.")
        _serve(source, options, world)
    except Exception as error:
        lifeline.end(error)
    finally:
        world.close()


@torch.inference_mode()
def _serve(source: ModelSource, options: EngineOptions, world: World) -> None:
    link = world.links[world.topology.superior_of(world.topology.rank)]
    if world.topology.rank in world.topology.leaders:
        relay.serve(Replica(source.name, options, world), link)
        return
    device = world.open_device()
    with device.confined():
        stage = Stage(source, device, options, world)
        allocate_caches([stage], options)
        world.gather()
        while True:
            stage.obey(link.receive())


class Lifeline:
    """Ends this process once rank 0 has gone, whatever the process is waiting in."""

    def __init__(self, link: Link, rank: int, alarm: Callable[[], None]) -> None:
        self._link, self._rank, self._alarm = link, rank, alarm
        self._cause = "Rank 0 died, or its host cannot be reached."
        self._heard, self._left = threading.Event(), threading.Event()
        threading.Thread(target=self._hold, name="polyrail-lifeline", daemon=True).start()

    def end(self, error: Exception) -> None:
        """Raises, unless `error` only means that rank 0 has closed the engine."""
        words = str(error) if isinstance(error, PolyrailError) else _named(error)
        self._link.send(words.encode())
        self._heard.wait(LAST_SECONDS)
        self._left.set()
        if self._cause != GOODBYE.decode():
            raise DeviceError(self._cause if self._heard.is_set() else words) from error

    def _hold(self) -> None:
        with suppress(OSError):
            self._cause = self._link.receive().decode()
        self._heard.set()
        self._alarm()
        if not self._left.wait(LAST_SECONDS):
            if failed := self._cause != GOODBYE.decode():
                print(f"Rank {self._rank} stops. {self._cause}", file=sys.stderr, flush=True)
            os._exit(int(failed))


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
