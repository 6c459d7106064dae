"""The loop of rank 0, which answers for all the ranks."""

import weakref

import torch

from polyrail.core.distributed.topology import Topology
from polyrail.core.distributed.world import World
from polyrail.core.intake import Prompt
from polyrail.core.options import EngineOptions
from polyrail.core.parallel import follow_if_launched
from polyrail.core.parallel.replica import Replica
from polyrail.core.parallel.stage import LeadingStage
from polyrail.core.params import SamplingParams
from polyrail.core.request import Request
from polyrail.core.runner import context_length
from polyrail.devices import Device
from polyrail.errors import PolyrailError
from polyrail.models.loading.loader import ModelSource
from polyrail.models.sharding import check_layout


class Leader(Replica):
    def __init__(self, model: str, options: EngineOptions) -> None:
        follow_if_launched(model, options)
        world = World(Topology.find(options), options)
        self._watch = world.monitor
        self._dismiss = weakref.finalize(self, world.close)
        try:
            super().__init__(model, options, world)
        except BaseException as error:
            cause = self._watch.explain(error)
            self._dismiss()
            if cause is error:
                raise
            raise cause from error

    @property
    def failure(self) -> PolyrailError | None:
        return self._watch.failure

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Request:
        self._watch.check()
        return super().prepare(prompt, params)

    def submit(self, request: Request) -> None:
        self._watch.check()
        super().submit(request)

    def step(self) -> list[Request]:
        self._watch.step = object()
        served: list[Request] = []
        try:
            self._watch.check()
            served = self._step_everywhere()
            self._watch.check()  # on a card, an aborted collective gives garbage and no error
            return served
        except BaseException as error:
            # The ranks may now be at different points of the step, for good.
            cause, open_requests = self._watch.explain(error), self._open_requests()
            self._drop_all("")
            for request in (*served, *open_requests):
                request.error = self.failure
            if cause is error:
                raise
            raise cause from error
        finally:
            self._watch.step = None

    def close(self) -> None:
        self._dismiss()
        super().close()

    def _load(self, source: ModelSource, device: Device) -> LeadingStage:
        topology, options = self._world.topology, self.options
        check_layout(source.model, options.tp, options.pp)
        context_length(source.model, options)
        if not topology.launched and not options.random_weights:
            source.stored_weights()  # so that one rank downloads them, or finds fault
        job = {"model": str(source.folder.absolute()), "config": source.config.values}
        self._world.start("polyrail.core.parallel.follower:follow", job, device.name)
        return super()._load(source, device)

    def _step_everywhere(self) -> list[Request]:
        with torch.inference_mode():
            return self._step() if self._owners else []

    def _open_requests(self) -> list[Request]:
        return list(self._owners.values())
