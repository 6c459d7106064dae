"""This process's device, and its groups among the ranks of a run."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from polyrail import ops
from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import open_rank_device
from polyrail.devices import Device
from polyrail.devices.groups import INTERFACE_VARIABLES
from polyrail.errors import PolyrailError
from polyrail.train.settings import Settings

T = TypeVar("T")

AXES = ("dp", "pp", "fsdp", "tp")
PATIENCE = timedelta(hours=1)
"""One rank may read its data or weights for much longer than another."""


class Ranks:
    """They count through tp, then fsdp, then pp, then dp: those that talk most are nearest."""

    def __init__(self, settings: Settings, rank: int, device: Device) -> None:
        self.device, self.on = device, device.torch_device
        self.is_first, self.count = rank == 0, settings.engine.ranks
        self.tp, self.fsdp, self.stages = settings.tp, settings.fsdp, settings.pp
        self.replica_size = self.tp * self.fsdp * self.stages
        replica, self.in_replica = divmod(rank, self.replica_size)
        self.stage, in_stage = divmod(self.in_replica, self.tp * self.fsdp)
        self.shard, self.peer = divmod(in_stage, self.tp)
        self.readers, self.reader = settings.replicas * self.fsdp, replica * self.fsdp + self.shard
        """How many ranks take different examples, and which of them this is."""
        self.peers = self.replica = None
        if self.count > 1:
            shape = (settings.replicas, self.stages, self.fsdp, self.tp)
            self.mesh = init_device_mesh(self.on.type, shape, mesh_dim_names=AXES)
            self.peers = ops.Peers(self.mesh.get_group("tp"))
            self.replica, _ = dist.new_subgroups(self.replica_size, timeout=PATIENCE)

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def replica_total(self, values: Tensor) -> Tensor:
        if self.replica_size > 1:
            dist.all_reduce(values, group=self.replica)
        return values

    def in_each_of_replica(self, value: T) -> list[T]:
        values = [value] * self.replica_size
        if self.replica_size > 1:
            dist.all_gather_object(values, value, group=self.replica)
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.total(torch.tensor(float(flag), device=self.on)))

    def barrier(self) -> None:
        self.any(False)

    def by_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result or its error."""
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [work()]
            except (PolyrailError, OSError) as error:
                outcome = [error]
        if self.count > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: T = outcome[0]
        return result


@contextmanager
def joined(settings: Settings, topology: Topology, store: Any = None) -> Iterator[Ranks]:
    with ExitStack() as held:
        device = open_rank_device(topology, settings.engine, uses_collectives=topology.ranks > 1)
        held.enter_context(closing(device))
        held.enter_context(device.confined())
        device.activate()
        if topology.ranks > 1:
            backend = device.collective_backend
            if topology.local_ranks == topology.ranks and sys.platform == "linux":
                # Left to itself, a backend would listen where other hosts can reach it.
                os.environ.setdefault(INTERFACE_VARIABLES.get(backend, "GLOO_SOCKET_IFNAME"), "lo")
            dist.init_process_group(
                backend,
                store=store,
                rank=topology.rank,
                world_size=topology.ranks,
                timeout=PATIENCE,
            )
        yield Ranks(settings, topology.rank, device)
        if topology.ranks > 1:  # After a failure, it would wait for ranks that are gone.
            dist.destroy_process_group()
