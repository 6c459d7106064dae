"""The loop of one replica, which runs on its first rank."""

from collections import deque
from contextlib import ExitStack
from functools import partial

from polyrail.core.distributed.world import World
from polyrail.core.intake import Prompt
from polyrail.core.loop import Loop
from polyrail.core.options import EngineOptions
from polyrail.core.parallel.pipeline import Flight, PipelineScheduler, PipelineSpeculator
from polyrail.core.parallel.stage import LeadingStage
from polyrail.core.params import SamplingParams
from polyrail.core.request import Request
from polyrail.devices import Device
from polyrail.models.loading.loader import ModelSource
from polyrail.text.spec import Encoded


class Replica(Loop):
    runner: LeadingStage

    def __init__(self, model: str, options: EngineOptions, world: World) -> None:
        self._world = world
        self._flights: deque[Flight] = deque()
        if options.pp > 1:
            self._new_scheduler = partial(PipelineScheduler, stages=options.pp)
            self._new_speculator = PipelineSpeculator
        with ExitStack() as self._loading:
            super().__init__(model, options)
        world.gather()

    def adopt(self, prompt: Prompt, params: SamplingParams, encoded: Encoded) -> Request:
        """As `prepare`, for a request that rank 0 has tokenised."""
        return self._intake.request(prompt, params, encoded)

    def close(self) -> None:
        self._flights.clear()
        super().close()

    def _open_device(self) -> Device:
        return self._world.open_device()

    def _load(self, source: ModelSource, device: Device) -> LeadingStage:
        self._loading.enter_context(device.confined())
        return LeadingStage(source, device, self.options, self._world)

    def _step(self) -> list[Request]:
        with self.runner.device.confined():
            return super()._step() if self.options.pp == 1 else self._step_pipeline()

    def _step_pipeline(self) -> list[Request]:
        """Starts steps until every stage has one, and finishes the oldest."""
        scheduler, speculator = self.scheduler, self._speculator
        assert isinstance(scheduler, PipelineScheduler)
        assert isinstance(speculator, PipelineSpeculator)
        while len(self._flights) < self.options.pp and (step := scheduler.schedule()).chunks:
            self.runner.start(speculator.lengthened(step, self._owners))
            self._flights.append(speculator.flight(step, self._owners))
        flight, hidden = self._flights.popleft(), self.runner.finish()
        survivors = scheduler.survivors(flight.step)
        scheduler.commit(survivors)
        speculator.land(flight, survivors.chunks)
        return self._conclude(flight.step, hidden, flight.owners)
