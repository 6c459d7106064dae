"""One engine over several processes, or ranks.

Rank 0 is the user's process. It schedules and samples, and the others compute what it sends them.
With several replicas, the first rank of each does so for the requests that rank 0 passes on.
Importing this brings no torch, so that a worker is tied to its parent before it waits for that.
"""

from polyrail.core.distributed.topology import Topology
from polyrail.core.options import EngineOptions


def follow_if_launched(model: str, options: EngineOptions) -> bool:
    """On a launcher's ranks other than 0, serves rank 0 and then exits.

    Elsewhere, says whether such ranks wait for this one to load the model.
    """
    if options.ranks == 1:
        return False
    if (topology := Topology.find(options)).rank > 0:
        from polyrail.core.parallel.follower import follow_launched

        follow_launched(model, options, topology)
    return topology.launched
