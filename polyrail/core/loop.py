"""Requests go in, and each `step` moves all of them on. For one thread at a time."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from polyrail.core.capacity import Capacity
from polyrail.core.defaults import GenerationDefaults
from polyrail.core.intake import Intake, Prompt
from polyrail.core.options import EngineOptions
from polyrail.core.outputs import Stats
from polyrail.core.params import SamplingParams
from polyrail.core.picker import Picker
from polyrail.core.request import Picks, Request
from polyrail.core.runner import Runner, allocate_caches
from polyrail.core.sampler import Sampler
from polyrail.core.scheduler import Scheduler
from polyrail.core.sequence import Group, Step
from polyrail.core.speculation import (
    Drafter,
    DraftModel,
    Lookup,
    Speculator,
    check_draft,
    draft_runner,
)
from polyrail.devices import Device, open_device
from polyrail.errors import ModelError, PolyrailError, RequestError
from polyrail.gc_pause import gc_paused
from polyrail.models.decoder import EncoderDecoder
from polyrail.models.loading.loader import ModelSource
from polyrail.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Loop:
    _new_scheduler: Callable[..., Scheduler] = Scheduler
    _new_speculator: Callable[..., Speculator] = Speculator

    def __new__(cls, model: str, options: EngineOptions, *_: object) -> "Loop":
        """With several ranks, gives the kind of loop that leads them."""
        if cls is not Loop or options.ranks == 1:
            return super().__new__(cls)
        from polyrail.core.parallel.leader import Leader
        from polyrail.core.parallel.router import Router

        return super().__new__(Router if options.dp > 1 else Leader)

    @gc_paused()
    @torch.inference_mode()
    def __init__(self, model: str, options: EngineOptions) -> None:
        self.options = options
        device = self._open_device()
        try:
            source = ModelSource(
                model, options.hub, options.model_format, options.lora, options.revision
            )
            self.tokenizer = _tokenizer(source.folder, options)
            stops = self.tokenizer.stop_token_ids if self.tokenizer else ()
            defaults = GenerationDefaults(source.folder, source.config.values, stops)
            draft = options.draft_model and ModelSource(options.draft_model, options.hub)
            if draft:
                check_draft(draft, _tokenizer(draft.folder, options), source, self.tokenizer)
            self.runner = runner = self._load(source, device)
            self._draft_runner = draft_runner(draft, runner, options) if draft else None
            allocate_caches(list(filter(None, [runner, self._draft_runner])), options)
        except BaseException:
            device.close()
            raise
        self.capacity = capacity = Capacity(
            runner.context_length,
            runner.cache.blocks,
            runner.block_size,
            rows=min(options.max_batch_size, options.max_batch_tokens),
            encodes=isinstance(runner.model, EncoderDecoder),
        )
        self._intake = Intake(self.tokenizer, defaults, runner.model, capacity)
        self.max_length = capacity.max_length
        self.defaults, self.vocab_size = defaults, runner.model.vocab_size
        self._picker = Picker(runner)
        self._start_afresh()

    @property
    def busy(self) -> bool:
        return bool(self._owners)

    @property
    def failure(self) -> PolyrailError | None:
        """Why the engine has stopped for good: a rank died or hung. Any thread may ask."""
        return None

    @property
    def sampler(self) -> Sampler:
        return self._picker.sampler

    @sampler.setter
    def sampler(self, sampler: Sampler) -> None:
        self._picker.sampler = sampler

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Request:
        """Tokenises and checks. Unlike the other methods, any thread may call this at any time."""
        if not hasattr(self, "_intake"):
            raise PolyrailError("The engine is closed. Make a new one.")
        return self._intake.request(prompt, params)

    def submit(self, request: Request) -> None:
        for group in request.groups:
            self._owners[group] = request
            self.scheduler.add(group)

    def abort(self, request: Request, error: PolyrailError | None = None) -> None:
        if request.finished:
            return
        request.error = error or RequestError("The request was aborted.")
        for group in request.groups:
            if self._owners.pop(group, None) and group.sequences:
                self.scheduler.remove(group)

    def step(self) -> list[Request]:
        """Runs the model once. Returns the requests that got a token or failed."""
        try:
            # A caller that runs many steps may have entered the mode once for all.
            with nullcontext() if torch.is_inference_mode_enabled() else torch.inference_mode():
                return self._step() if self.busy else []
        except BaseException as error:
            # The step may have stopped at any line, so none of the bookkeeping is trusted.
            self._drop_all(f"A step was interrupted by {type(error).__name__}. Submit again.")
            raise

    def stats(self) -> Stats:
        return Stats(
            total_blocks=self.scheduler.pool.total,
            free_blocks=self.scheduler.pool.free,
            preemptions=self.scheduler.preemptions,
            prefix_hit_tokens=self.scheduler.prefix_hit_tokens,
            drafted_tokens=self._speculator.drafted,
            accepted_tokens=self._speculator.accepted,
        )

    def close(self) -> None:
        if hasattr(self, "runner"):
            self._drop_all("The engine was closed.")
            device = self.runner.device
            del self.runner, self._picker, self._intake, self._draft_runner
            self._speculator = Speculator(None, self.scheduler, 0)
            device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_device(self) -> Device:
        return open_device(self.options.device, self.options.threads, self.options.device_ids)

    def _load(self, source: ModelSource, device: Device) -> Runner:
        return Runner(source, device, self.options)

    def _step(self) -> list[Request]:
        step = self.scheduler.schedule()
        hidden = self.runner.forward(self._speculator.lengthened(step, self._owners))
        self.scheduler.commit(step)
        return self._conclude(step, hidden, self._owners)

    def _conclude(
        self, step: Step, hidden: Tensor, owners: Mapping[Group, Request]
    ) -> list[Request]:
        picks = self._picker.pick(step.chunks, hidden, owners, self._speculator.guesses)
        self._speculator.verify(picks)
        ready = (chunk.group for chunk in step.chunks if chunk.sequence.backlog == 0)
        served = {group: owners[group] for group in ready}
        for group, request in served.items():
            if request.error is None:  # or another of its groups has just failed
                self._advance(request, group, picks)
        return list(dict.fromkeys(served.values()))

    def _advance(self, request: Request, group: Group, picks: Picks) -> None:
        try:
            request.advance(group, picks, partial(self.scheduler.regroup, group))
        except RequestError as error:
            self.abort(request, error)
        if not group.sequences:
            self._owners.pop(group, None)

    def _start_afresh(self) -> None:
        options = self.options
        self._owners: dict[Group, Request] = {}
        self.scheduler = self._new_scheduler(
            self.runner.cache.blocks,
            self.runner.block_size,
            options.max_batch_size,
            options.max_batch_tokens,
            options.prefix_caching,
        )
        drafter: Drafter | None = Lookup() if options.speculate else None
        if self._draft_runner:
            drafter = DraftModel(self._draft_runner, options.max_batch_tokens)
        cheap_rows = self.runner.device.cheap_rows
        self._speculator = self._new_speculator(drafter, self.scheduler, cheap_rows)

    def _drop_all(self, reason: str) -> None:
        for request in self._owners.values():
            request.error = RequestError(reason)
        self._start_afresh()


def _tokenizer(folder: Path, options: EngineOptions) -> Tokenizer | None:
    try:
        return Tokenizer.load(folder)
    except ModelError as error:
        if not options.random_weights:
            raise
        logger.warning("Going on without a tokenizer, since the weights are random. %s", error)
        return None
