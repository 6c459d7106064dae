"""One training rank's device, its coordinates in the parallel layout, and its process groups."""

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
"""The last axis varies fastest, so the ranks that communicate most are neighbours."""
COLLECTIVE_TIMEOUT = timedelta(hours=1)
"""One rank may read its data or weights for much longer than another."""


class ParallelContext:
    """Its collectives also work on a single rank, where they do nothing."""

    def __init__(self, settings: Settings, rank: int, device: Device) -> None:
        self.device, self.torch_device = device, device.torch_device
        self.rank, self.is_main, self.world_size = rank, rank == 0, settings.engine.ranks
        self.tp, self.fsdp, self.stages = settings.tp, settings.fsdp, settings.pp
        self.replica_size = self.tp * self.fsdp * self.stages
        replica, self.rank_in_replica = divmod(rank, self.replica_size)
        self.stage, rank_in_stage = divmod(self.rank_in_replica, self.tp * self.fsdp)
        self.fsdp_rank, self.tp_rank = divmod(rank_in_stage, self.tp)
        self.data_ranks = settings.replicas * self.fsdp
        """The number of ranks that take different examples: dp x fsdp."""
        self.data_rank = replica * self.fsdp + self.fsdp_rank
        self.peers = self._replica_group = None
        if self.world_size > 1:
            shape = (settings.replicas, self.stages, self.fsdp, self.tp)
            self.mesh = init_device_mesh(self.torch_device.type, shape, mesh_dim_names=AXES)
            self.peers = ops.Peers(self.mesh.get_group("tp"))
            self._replica_group, _ = dist.new_subgroups(
                self.replica_size, timeout=COLLECTIVE_TIMEOUT
            )

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def all_reduce_in_replica(self, values: Tensor) -> Tensor:
        if self.replica_size > 1:
            dist.all_reduce(values, group=self._replica_group)
        return values

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_gather_in_replica(self, value: T) -> list[T]:
        values = [value] * self.replica_size
        if self.replica_size > 1:
            dist.all_gather_object(values, value, group=self._replica_group)
        return values

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        return bool(self.all_reduce(torch.tensor(float(flag), device=self.torch_device)))

    def barrier(self) -> None:
        self.any(False)

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or raises its error."""
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except (PolyrailError, OSError) as error:
                outcome = [error]
        if self.world_size > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: T = outcome[0]
        return result


@contextmanager
def open_parallel_context(
    settings: Settings, topology: Topology, store: Any = None
) -> Iterator[ParallelContext]:
    """Opens this rank's device, and makes torch's default process group through `store`."""
    with ExitStack() as stack:
        device = open_rank_device(topology, settings.engine, uses_collectives=topology.ranks > 1)
        stack.enter_context(closing(device))
        stack.enter_context(device.confined())
        device.activate()
        if topology.ranks > 1:
            backend = device.collective_backend
            if topology.local_ranks == topology.ranks and sys.platform == "linux":
                # By default a backend listens on an interface that other hosts can reach.
                os.environ.setdefault(INTERFACE_VARIABLES.get(backend, "GLOO_SOCKET_IFNAME"), "lo")
            dist.init_process_group(
                backend,
                store=store,
                rank=topology.rank,
                world_size=topology.ranks,
                timeout=COLLECTIVE_TIMEOUT,
            )
        yield ParallelContext(settings, topology.rank, device)
        if topology.ranks > 1:  # Not after a failure, when it would wait for ranks that are gone.
            dist.destroy_process_group()
