"""The local executor, which runs the engine loop's steps in the loop's own process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Protocol

from torch import Tensor

from polyrail.core.execution.adapters import AdapterChange
from polyrail.core.execution.graphs import Forwarded
from polyrail.core.execution.model_runner import ModelRunner
from polyrail.core.execution.pooler import with_pooled
from polyrail.core.execution.records import ModelInput, OutputFuture
from polyrail.core.execution.weight_update import WeightUpdate
from polyrail.errors import PolyrailError


class StepSampler(Protocol):
    last_sampled: Tensor | None
    """The tokens of the latest step, still on the device. Placeholders refer to them."""

    def __call__(
        self, step: ModelInput, head: Callable[[list[int]], Tensor], drawn: Tensor | None
    ) -> OutputFuture:
        """`head` gives the logits of some rows. `drawn` has the tokens if a graph has sampled."""


class Executor:
    def __init__(self, runner: ModelRunner, sampler: StepSampler) -> None:
        self.runner, self.sampler = runner, sampler
        self.num_stages = runner.options.pp
        """This many steps can be in flight, each with sequences of its own."""
        self.async_scheduling = runner.device.has_queue and self.num_stages == 1
        """Whether a step can be submitted before the host has the tokens of the one before it."""
        self.survives_failed_step = runner.options.tp * runner.options.pp == 1
        """Several ranks do not, since a failure may leave them at different points of the step."""
        self.last_hidden: Tensor | None = None
        """The final hidden states of the step that was last sampled, until the next one runs."""

    @property
    def failure(self) -> PolyrailError | None:
        """Why the engine has stopped for good: a rank died or hung. Any thread may ask."""
        return None

    def submit(self, step: ModelInput) -> OutputFuture:
        return self._sample(step, self.runner.forward(step, self.sampler.last_sampled))

    def change_adapters(self, change: AdapterChange) -> None:
        self.runner.change_adapters(change)

    def update_weights(self, update: WeightUpdate) -> None:
        self.runner.update_weights(update)

    def stepping(self) -> AbstractContextManager[object]:
        """Surrounds each turn of the engine loop."""
        return nullcontext()

    def close(self) -> None:
        device = self.runner.device
        # These go first, so that the device can give their memory back.
        del self.runner, self.sampler, self.last_hidden
        device.close()

    def _sample(self, step: ModelInput, forwarded: Forwarded) -> OutputFuture:
        self.last_hidden = forwarded.hidden
        output = self.sampler(step, partial(self.runner.logits, forwarded), forwarded.tokens)
        if step.pooled_rows:
            return with_pooled(output, self.runner, step, forwarded.hidden)
        return output
