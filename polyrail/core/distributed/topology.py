"""Where a process stands among the ranks, and which launcher, if any, put it there."""

import os
from dataclasses import dataclass
from typing import Self

from polyrail.core.options import EngineOptions
from polyrail.errors import OptionError

LOOPBACK = "127.0.0.1"
USUAL_PORT = 29500

LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
"""The variables of torchrun, Open MPI and MPICH."""


@dataclass(frozen=True)
class Topology:
    """Ranks count through a stage, then through a replica's stages, then through the replicas."""

    tp: int
    pp: int
    dp: int
    rank: int
    local_rank: int
    local_ranks: int
    """On this host."""
    launched: bool = False

    @classmethod
    def local(cls, options: EngineOptions, rank: int) -> Self:
        return cls(options.tp, options.pp, options.dp, rank, rank, options.ranks)

    @classmethod
    def find(cls, options: EngineOptions) -> Self:
        """As a launcher says. With none, this is rank 0, and it starts the others."""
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
        return self._run_of(self.tp * self.pp)

    @property
    def peers(self) -> range:
        """The ranks of its stage."""
        return self._run_of(self.tp)

    @property
    def stage(self) -> int:
        return self.replica.index(self.rank) // self.tp

    @property
    def ring(self) -> range:
        """The ranks that hand one another a step, one from each stage."""
        return self.replica[self.rank % self.tp :: self.tp]

    @property
    def leaders(self) -> range:
        """The first rank of each replica."""
        return range(0, self.ranks, self.tp * self.pp)

    def superior_of(self, rank: int) -> int:
        """Whose messages a rank waits for."""
        return 0 if rank in self.leaders else rank - rank % self.leaders.step

    def meeting_point(self) -> tuple[str, int]:
        """Of a launcher's ranks."""
        host = os.environ.get("MASTER_ADDR")
        if not host and self.local_ranks < self.ranks:
            raise OptionError(
                "Ranks on several hosts need to know where rank 0 is. Set MASTER_ADDR to its "
                "address for all of them, as in `mpirun -x MASTER_ADDR=10.0.0.1`."
            )
        return host or LOOPBACK, _number("MASTER_PORT", USUAL_PORT)

    def _run_of(self, size: int) -> range:
        first = self.rank - self.rank % size
        return range(first, first + size)


def launched_ranks() -> int:
    """How many a launcher has started. 1 where there is none."""
    sizes = (_number(size, 1) for rank, size, *_ in LAUNCHERS if rank in os.environ)
    return next((size for size in sizes if size > 1), 1)


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise OptionError(f"{variable} must be a whole number, not {text!r}. Set it or unset it.")
    return int(text)
