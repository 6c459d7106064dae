"""Under torchrun or mpirun every rank runs the user's program. Only rank 0 may get past here."""

import sys

from polyrail.core.distributed.topology import Topology
from polyrail.core.options import EngineOptions


def follow_if_launched(model: str, options: EngineOptions) -> bool:
    """On a launcher's ranks other than 0, serves rank 0 and then exits.

    Elsewhere, returns whether such ranks are waiting for this one to load the model.
    """
    if options.ranks == 1:
        return False
    if (topology := Topology.find(options)).rank == 0:
        return topology.launched
    # These import torch, which a command should not wait for before it has checked its arguments.
    from polyrail.core.distributed.job import run_launched
    from polyrail.core.engine.loading import run_worker

    run_launched(lambda world, job: run_worker(world, job | {"model": model}), topology, options)
    sys.exit(0)
