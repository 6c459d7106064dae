"""A process's rank, its place in the parallel layout, and the launcher that started it."""

import os
from dataclasses import dataclass
from typing import Self

from polyrail.core.options import EngineOptions
from polyrail.errors import OptionError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
SUPERVISOR = -1
"""The rank of a process that starts and watches all ranks, and computes nothing itself."""

LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
"""The variables of torchrun, Open MPI and MPICH."""


@dataclass(frozen=True)
class Topology:
    """Consecutive ranks form a tensor-parallel group, groups a pipeline, and pipelines replicas."""

    tp: int
    pp: int
    dp: int
    rank: int
    local_rank: int
    local_ranks: int
    """The number of ranks on this host."""
    launched: bool = False

    @classmethod
    def local(cls, options: EngineOptions, rank: int) -> Self:
        return cls(options.tp, options.pp, options.dp, rank, rank, options.ranks)

    @classmethod
    def find(cls, options: EngineOptions) -> Self:
        """Reads a launcher's variables. Without them this is rank 0, which starts the others."""
        for rank, size, local_rank, local_size in LAUNCHERS:
            if rank not in os.environ or (launched := _number(size, 1)) == 1:
                continue
            if launched != options.ranks:
                raise OptionError(
                    f"The launcher started {launched} ranks ({size}), and tp x pp x dp is "
                    f"{options.ranks}. Make them equal, or unset {rank} to start workers here."
                )
            numbers = _number(rank, 0), _number(local_rank, 0), _number(local_size, 1)
            return cls(options.tp, options.pp, options.dp, *numbers, launched=True)
        return cls.local(options, 0)

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def replica(self) -> range:
        return self._group_of(self.tp * self.pp)

    @property
    def peers(self) -> range:
        """The tensor-parallel group: the ranks of this rank's pipeline stage."""
        return self._group_of(self.tp)

    @property
    def stage(self) -> int:
        return self.replica.index(self.rank) // self.tp

    @property
    def ring(self) -> range:
        """The pipeline-parallel group: one rank from each stage, in order."""
        return self.replica[self.rank % self.tp :: self.tp]

    @property
    def leaders(self) -> range:
        """The first rank of each replica."""
        return range(0, self.ranks, self.tp * self.pp)

    def controller_of(self, rank: int) -> int:
        """The rank that sends `rank` its work: its replica's leader, or rank 0 for a leader."""
        return 0 if rank in self.leaders else rank - rank % self.leaders.step

    def master_address(self) -> tuple[str, int]:
        """The host and port of the store where a launcher's ranks meet."""
        host = os.environ.get("MASTER_ADDR")
        if not host and self.local_ranks < self.ranks:
            raise OptionError(
                "Ranks on several hosts need to know where rank 0 is. Set MASTER_ADDR to its "
                "address for all of them, as in `mpirun -x MASTER_ADDR=10.0.0.1`."
            )
        return host or LOOPBACK, _number("MASTER_PORT", DEFAULT_PORT)

    def _group_of(self, size: int) -> range:
        first = self.rank - self.rank % size
        return range(first, first + size)


def launched_ranks() -> int:
    """The number of ranks that a launcher has started, or 1 without a launcher."""
    sizes = (_number(size, 1) for rank, size, *_ in LAUNCHERS if rank in os.environ)
    return next((size for size in sizes if size > 1), 1)


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise OptionError(f"{variable} must be a whole number, not {text!r}. Set it or unset it.")
    return int(text)
