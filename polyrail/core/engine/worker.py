"""What every rank but 0 does: it loads its part of the model, and serves until rank 0 closes."""

import json
from typing import Any

import torch

from polyrail.core.distributed.world import World
from polyrail.core.engine.loading import load_loop, open_source
from polyrail.core.engine.relay import serve_replica
from polyrail.core.execution.distributed import StageRunner
from polyrail.core.execution.model_runner import allocate_caches
from polyrail.errors import OptionError


@torch.inference_mode()
def run_worker(world: World, job: dict[str, Any]) -> None:
    model, topology = job["model"], world.topology
    source = open_source(model, world.options)
    if json.dumps(source.config.values) != json.dumps(job["config"]):
        raise OptionError(f"{model} is not the model that rank 0 has. Give all ranks the same.")
    link = world.links[topology.controller_of(topology.rank)]
    if topology.rank in topology.leaders:
        serve_replica(load_loop(model, world.options, world), link)
        return
    device = world.open_device()
    with device.confined():
        allocate_caches([runner := StageRunner(source, device, world)])
        world.gather()
        runner.follow(link)
