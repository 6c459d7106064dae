"""Starts what an engine steps: one loop, or with data parallelism a router over several."""

from contextlib import closing

from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import World
from polyrail.core.engine.data_parallel import DataParallelRouter
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.core.engine.loading import load_loop
from polyrail.core.engine.loop import EngineLoop
from polyrail.core.options import EngineOptions

Loop = EngineLoop | DataParallelRouter


def start_loop(model: str, options: EngineOptions) -> Loop:
    if options.ranks == 1:
        return load_loop(model, options)
    follow_if_launched(model, options)
    world = World(Topology.find(options), options)
    try:
        loop = load_loop(model, options, world)
    except BaseException as error:
        with closing(world):
            world.monitor.abort(error)
    return DataParallelRouter(loop, world) if options.dp > 1 else loop
