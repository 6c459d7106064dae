"""The life of every rank but 0: load, and do as told until rank 0 lets go."""

import json
import sys
from typing import Any, NoReturn

import torch

from polyrail.core.distributed.job import run_launched
from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import World
from polyrail.core.options import EngineOptions
from polyrail.core.parallel import relay
from polyrail.core.parallel.replica import Replica
from polyrail.core.parallel.stage import Stage
from polyrail.core.runner import allocate_caches
from polyrail.errors import OptionError
from polyrail.models.loading.loader import ModelSource


def follow_launched(model: str, options: EngineOptions, topology: Topology) -> NoReturn:
    run_launched(lambda world, job: follow(world, job | {"model": model}), topology, options)
    sys.exit(0)


@torch.inference_mode()
def follow(world: World, job: dict[str, Any]) -> None:
    model, options = job["model"], world.options
    source = ModelSource(model, options.hub, options.model_format, options.lora, options.revision)
    if json.dumps(source.config.values) != json.dumps(job["config"]):
        raise OptionError(f"{model} is not the model that rank 0 has. Give all ranks the same.")
    link = world.links[world.topology.controller_of(world.topology.rank)]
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
