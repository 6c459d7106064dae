"""The engine loop: schedules a step, submits it to the executor, and applies its output."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch

from polyrail.core.engine.output_processor import OutputProcessor
from polyrail.core.engine.step_builder import OutputRowMap, StepBuilder, add_placeholders
from polyrail.core.execution.adapters import AdapterChange
from polyrail.core.execution.executor import Executor
from polyrail.core.execution.records import ModelInput, OutputFuture
from polyrail.core.execution.weight_update import WeightUpdate
from polyrail.core.outputs import EngineInfo, Stats
from polyrail.core.params import SamplingParams
from polyrail.core.requests.builder import Prompt, RequestBuilder
from polyrail.core.requests.request import BaseRequest, Request
from polyrail.core.requests.tasks import Tasks
from polyrail.core.sampling.speculation.drafter import Draft, Drafter
from polyrail.core.sampling.speculation.speculator import Speculator
from polyrail.core.scheduling.cache_manager import CacheManager
from polyrail.core.scheduling.scheduler import Scheduler
from polyrail.core.scheduling.sequence import ScheduledStep, SequenceGroup
from polyrail.errors import DeviceError, PolyrailError, RequestError, first_line, is_out_of_memory
from polyrail.models.decoder import Encoder
from polyrail.models.prompt_inputs import PromptInputs

logger = logging.getLogger(__name__)

CLOSED = "The engine is closed. Make a new one."
OUT_OF_MEMORY = (
    "The device ran out of memory in a step with this request. Submit it again. If that happens "
    "often, lower kv_cache_memory, max_batch_tokens or max_batch_size."
)


class InFlightStep(NamedTuple):
    scheduled: ScheduledStep
    model_input: ModelInput
    owners: OutputRowMap
    drafts: list[Draft]
    output: OutputFuture
    needs_sync: bool
    """Whether the next step must wait for this one's tokens."""


class EngineLoop:
    """Nothing else changes a request. One thread may use it at a time, unless a method says so."""

    def __init__(
        self,
        executor: Executor,
        builder: RequestBuilder,
        tasks: Tasks,
        info: EngineInfo,
        new_drafter: Callable[[], Drafter] | None,
    ) -> None:
        self.executor, self._tasks, self._new_drafter = executor, tasks, new_drafter
        self.info, self.tokenizer, self.defaults = info, builder.tokenizer, builder.defaults
        self.adapters = builder.adapters
        self.tell_replicas: Callable[[AdapterChange | WeightUpdate], None] = lambda change: None
        self.max_length = builder.capacity.max_length
        if tasks.pooling and not tasks.generation:
            self.max_length = min(self.max_length, tasks.pooling.max_length)
        self._speculator: Speculator | None = None
        self._is_closed = False
        self._served_between_steps: list[BaseRequest] = []
        self._reset()

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._served_between_steps)

    @property
    def num_groups(self) -> int:
        """The number of sequence groups that are running or waiting."""
        return len(self._requests)

    def check_health(self) -> None:
        """Raises if the engine is closed, or has lost a rank. Any thread may call it."""
        if self._is_closed:
            raise PolyrailError(CLOSED)
        if (failure := self.executor.failure) is not None:
            raise failure.with_traceback(None)

    @property
    def tasks(self) -> Tasks:
        """Any thread may use these to prepare requests."""
        self.check_health()
        return self._tasks

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Request:
        return self.tasks.generation_builder().build(prompt, params)

    def submit(self, request: BaseRequest) -> None:
        self.check_health()
        for group in request.groups:
            self._requests[group] = request
            self.scheduler.add(group)

    def abort(self, request: BaseRequest) -> None:
        if not request.finished:
            request.error = RequestError("The request was aborted.")
        request.adapter = None
        for group in request.groups:
            if self._requests.pop(group, None) and group.sequences:
                self.scheduler.remove(group)

    def change_adapters(self, change: AdapterChange) -> None:
        self.check_health()
        self.executor.change_adapters(change)
        self.tell_replicas(change)

    def update_weights(self, update: WeightUpdate) -> None:
        """Running requests keep their tokens, and compute their KV again with the new weights."""
        self.check_health()
        with self.executor.stepping(), torch.inference_mode():
            while self._in_flight:
                self._served_between_steps += self._finish(self._in_flight.popleft())
            self.scheduler.forget_cached()
            self.executor.update_weights(update)
        self.tell_replicas(update)

    def step(self) -> list[BaseRequest]:
        """Finishes one step, and returns the requests that advanced in it or failed."""
        if served := self._served_between_steps:
            self._served_between_steps = []
            return list(dict.fromkeys(served))
        try:
            # A caller that runs many steps may have entered inference mode once for all of them.
            mode = nullcontext() if torch.is_inference_mode_enabled() else torch.inference_mode()
            with self.executor.stepping(), mode:
                self.adapters.free_unused(self.change_adapters)
                while self._may_submit() and (step := self.scheduler.schedule()).chunks:
                    if not self._try_submit(step):
                        return self._fail_for_memory(step)
                return self._finish(self._in_flight.popleft()) if self._in_flight else []
        except BaseException as error:
            # The step may have stopped at any line, so none of the bookkeeping is trusted.
            cause = f"A step was interrupted by {type(error).__name__}. Submit again."
            self._fail_all(self.executor.failure, cause)
            self._reset()
            raise

    def stats(self) -> Stats:
        cache, speculator = self.scheduler.cache, self._speculator
        num_groups = len(cache.config.window_blocks)  # Stats counts one block per group as one
        return Stats(
            total_blocks=cache.pool.num_blocks // num_groups,
            free_blocks=cache.pool.num_free // num_groups,
            preemptions=self.scheduler.num_preemptions,
            prefix_hit_tokens=self.scheduler.num_prefix_hit_tokens,
            drafted_tokens=speculator.num_drafted if speculator else 0,
            accepted_tokens=speculator.num_accepted if speculator else 0,
        )

    def close(self) -> None:
        """Lets go of the model at once, without waiting for the garbage collector."""
        if not self._is_closed:
            self._is_closed, executor = True, self.executor
            self._fail_all(None, "The engine was closed.")
            del self.executor, self._tasks
            self._new_drafter = self._speculator = None
            executor.close()

    def _may_submit(self) -> bool:
        in_flight = self._in_flight
        if not in_flight:
            return bool(self._requests)
        return len(in_flight) < self._max_in_flight and not in_flight[-1].needs_sync

    def _try_submit(self, step: ScheduledStep) -> bool:
        """Returns False if the device runs out of memory."""
        try:
            self._in_flight.append(self._submit(step))
        except Exception as error:
            if not (is_out_of_memory(error) and self.executor.survives_failed_step):
                raise
            logger.warning("A step of %d tokens failed: %s", step.num_tokens, first_line(error))
            return False
        return True

    def _fail_for_memory(self, step: ScheduledStep) -> list[BaseRequest]:
        """Fails the requests of a step that could not run. All others go on."""
        served = [request for earlier in self._in_flight for request in self._finish(earlier)]
        self._in_flight.clear()
        for chunk in step.chunks:
            if request := self._requests.get(chunk.group):
                request.error = DeviceError(OUT_OF_MEMORY)
                self.abort(request)
                served.append(request)
        self.scheduler.commit(step)
        # What these two believe to be on the device may not have got there.
        self._steps = StepBuilder(self.executor.runner.cache_config, self._requests)
        if self._speculator and self._new_drafter:
            self._speculator.drafter = self._new_drafter()
        return list(dict.fromkeys(served))

    def _submit(self, step: ScheduledStep) -> InFlightStep:
        for group in step.admitted:
            self._requests[group].admit(group.num_cached)
        drafts: list[Draft] = []
        if self._speculator:
            drafts = self._speculator.add_drafts(step, self._steps.empty_drafts(step))
        model_input, owners = self._steps.build(step)
        output = self.executor.submit(model_input)
        needs_sync = self._async_scheduling and not add_placeholders(owners)
        return InFlightStep(step, model_input, owners, drafts, output, needs_sync)

    def _finish(self, step: InFlightStep) -> list[BaseRequest]:
        output = step.output.result()
        self.scheduler.commit(step.scheduled)
        served, ending = self._outputs.process(step.owners, output)
        if self._speculator:
            hidden = self.executor.last_hidden
            assert hidden is not None
            self._speculator.drafter.observe(step.scheduled, step.model_input, hidden)
            self._speculator.commit_accepted(step.drafts)
        for group in dict.fromkeys(ending):
            self._free_ended(group)
        for group in (*step.owners.sampled_groups, *(group for group, _ in step.owners.searches)):
            if group.prompt.when_longer and group in self._requests:
                self._restart_if_outgrown(group, group.prompt.when_longer)
        return served

    def _restart_if_outgrown(self, group: SequenceGroup, when_longer: PromptInputs) -> None:
        if len(group.sequences[0].tokens) > group.prompt.valid_length:
            self.scheduler.restart(group, when_longer)

    def _free_ended(self, group: SequenceGroup) -> None:
        if (request := self._requests.get(group)) is None:
            return
        if request.finished:
            self.abort(request)
            return
        assert isinstance(request, Request)  # Any other ends with its only sequence.
        going = [one for one in group.sequences if not request.choice_of[one].finish_reason]
        if not self.scheduler.fork_sequences(group, going):
            del self._requests[group]

    def _fail_all(self, failure: PolyrailError | None, cause: str) -> None:
        for request in self._requests.values():
            request.error, request.adapter = failure or RequestError(cause), None
        self._requests.clear()
        self._in_flight.clear()

    def _reset(self) -> None:
        executor, runner, options = self.executor, self.executor.runner, self.info.options
        cache = CacheManager(
            runner.cache_config, options.prefix_caching and not isinstance(runner.model, Encoder)
        )
        limits = options.max_batch_size, runner.max_batch_tokens, executor.num_stages
        self.scheduler = Scheduler(cache, *limits)
        self._requests: dict[SequenceGroup, BaseRequest] = {}
        self._in_flight: deque[InFlightStep] = deque()
        self._steps = StepBuilder(runner.cache_config, self._requests)
        self._outputs = OutputProcessor(self.scheduler, self._requests)
        self._speculator = None
        if self._new_drafter:
            drafter = self._new_drafter()
            self._speculator = Speculator(drafter, self.scheduler, runner.device.cheap_rows)
        # A drafter needs each sequence's latest token on the host.
        self._async_scheduling = executor.async_scheduling and not self._speculator
        self._max_in_flight = 2 if self._async_scheduling else executor.num_stages
