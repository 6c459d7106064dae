"""A run, as one rank sees it: from its settings to a tuned model."""

import logging
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import torch

from polyrail.errors import OptionError, PolyrailError
from polyrail.interrupts import STOP_SIGNALS, deferred_interrupt
from polyrail.models.loading.loader import ModelSource, overwrite
from polyrail.train import output
from polyrail.train.batches import BatchSampler
from polyrail.train.checkpoints import Checkpoints, State
from polyrail.train.data import open_data
from polyrail.train.data.examples import Dataset, Example
from polyrail.train.metrics import Figures, Metrics
from polyrail.train.model import build, compute_dtype, load_for_serving
from polyrail.train.objectives import CrossEntropy, Dpo, Objective, margins
from polyrail.train.optimizer import Optimizer, learning_rate
from polyrail.train.parallel_context import ParallelContext
from polyrail.train.param_shards import whole_parameters
from polyrail.train.passes import ForwardBackward
from polyrail.train.plan import Plan, check_model
from polyrail.train.result import write_adapter, write_model
from polyrail.train.serving_kernels import ServingKernels
from polyrail.train.settings import Kind, Settings

logger = logging.getLogger(__name__)

DATA_CHECKSUM = "checksum of the data, as max_length cuts it"
READS_WHOLE_ROWS = "reads whole rows"

Progress = Callable[[str, int, int], AbstractContextManager[Callable[[str], None]]]
"""Opens a progress bar from (title, total, done). Call the bar with a remark after each item."""


def no_progress(*_: object) -> AbstractContextManager[Callable[[str], None]]:
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class Report:
    output_dir: str
    is_adapter: bool
    steps: int
    loss: float | None
    eval_loss: float | None
    reward: float | None = None
    eval_reward: float | None = None


class Run:
    """The constructor writes nothing, and validates what it can before fetching weights."""

    headline = "loss"
    """The figure that the progress bar and the plot show."""

    def __init__(
        self,
        kind: Kind,
        settings: Settings,
        ranks: ParallelContext,
        folder: output.OutputDir,
        progress: Progress = no_progress,
    ) -> None:
        self._kind, self._settings, self._ranks, self._output = kind, settings, ranks, folder
        self._progress = progress if ranks.is_main else no_progress
        self._peak = settings.peak_rate(kind)
        settings.check_for(kind)
        ranks.run_on_main(folder.check)
        source = ModelSource(settings.model, settings.hub)
        check_model(source, settings)
        self._checkpoints = Checkpoints(
            folder.folder / output.CHECKPOINTS, ranks, settings.keep_checkpoints
        )
        last = ranks.run_on_main(self._checkpoints.last) if settings.resume else None
        self._saved = last.step if last else 0
        self._began = (
            datetime.fromisoformat(last.began) if last else ranks.run_on_main(datetime.now)
        )
        data, self._held_out = open_data(kind, settings, source, self._began)
        self.order = BatchSampler(data, settings.examples_per_step, settings.seed)
        self.steps = settings.max_steps or (settings.epochs or 1) * self.order.steps_per_epoch
        if settings.warmup_steps > self.steps:
            logger.warning("The run's %d steps end before its warm-up does.", self.steps)
        if self._saved > self.steps:
            raise OptionError(
                f"The run in {folder.folder} has made {self._saved} steps, and is now to make only "
                f"{self.steps}. Raise max_steps or epochs."
            )

        self._plan = Plan(source, settings)
        self._identity = _identity(kind, self._plan, data)
        if last:
            self._checkpoints.check(last, _comparable(self._identity, last, data))
        self._metrics: Metrics | None = None
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._kernels = self._serving_kernels()
            self._scorer, self.shards = build(self._plan, ranks, self._kernels)
            self.passes = ForwardBackward(self._scorer, ranks, settings)
            self.optimizer = Optimizer(self.shards, ranks, settings)
            self._prepare_objective()
            if self._saved:
                self._checkpoints.load(self._saved, self.optimizer)
            self._weights_changed()
            on_failure.pop_all()

    def close(self) -> None:
        """Frees what the run holds besides its tensors."""

    def finish(self) -> Report | None:
        ranks, settings, folder = self._ranks, self._settings, self._output.folder
        ranks.run_on_main(self._output.open)
        if ranks.is_main:
            self._metrics = Metrics(folder / output.METRICS, folder / output.PLOT, self._saved)
        if not self._saved:
            self._evaluate(0)
        with (
            self._progress("Steps", self.steps, self._saved) as advance,
            deferred_interrupt(STOP_SIGNALS) as caught,
        ):
            for step in range(self._saved + 1, self.steps + 1):
                self._record(figures := self.step(step))
                advance(f"{self.headline} {figures[self.headline]:.4f}")
                is_last, stops = step == self.steps, ranks.any(bool(caught))
                if is_last or step % (settings.eval_steps or self.steps) == 0:
                    self._evaluate(step)
                if is_last or stops or step % settings.save_steps == 0:
                    self._save(step)
                if stops:
                    logger.warning("Saved after step %d. Give --resume to go on.", step)
                    ranks.barrier()  # The first rank to exit ends the others.
                    raise KeyboardInterrupt
        if self._metrics is None:
            return None
        self._write_result()
        last = map(self._metrics.last, ("loss", "eval_loss", "reward", "eval_reward"))
        return Report(str(folder), bool(settings.lora_rank), self.steps, *last)

    def step(self, step: int) -> Figures:
        began, examples = time.perf_counter(), self.order.examples(step)
        figures = self._learn(examples, f"of step {step}")
        rate = learning_rate(step, self.steps, self._peak, self._settings)
        self.optimizer.update(step, rate, figures["grad_norm"])
        self._weights_changed()
        return self._step_record(step, examples, figures | {"learning_rate": rate}, began)

    def _step_record(
        self, step: int, examples: list[Example], figures: Figures, began: float
    ) -> Figures:
        self._ranks.device.synchronize()
        tokens = sum(len(row.ids) for example in examples for row in example.rows)
        return {
            "step": step,
            "epoch": step / self.order.steps_per_epoch,
            **figures,
            "tokens": tokens,
            "tokens_per_s": tokens / (time.perf_counter() - began),
        }

    def _serving_kernels(self) -> ServingKernels | None:
        """The kernels that the forward pass runs on, if not torch's."""
        settings, ranks = self._settings, self._ranks
        dtype = compute_dtype(settings.engine.dtype, ranks)
        # The serving model is whole on every rank, and is loaded from the checkpoint's floats.
        is_plain = not (settings.from_scratch or self._plan.source.format or ranks.replica_size > 1)
        if is_plain and ranks.device.torch_is_slow_in(dtype):
            return load_for_serving(settings, ranks, dtype)
        return None

    def _prepare_objective(self) -> None:
        """Is called while the weights are still the untrained ones."""
        self._objective: Objective = CrossEntropy()
        if self._kind == "dpo":
            self._objective = Dpo(self._settings.dpo_beta)
            self._score_references()

    def _weights_changed(self) -> None:
        if self._kernels and not self._settings.lora_rank:
            overwrite(self._kernels.served, whole_parameters(self.shards, self._ranks))

    def _learn(self, examples: list[Example], when: str) -> Figures:
        return self._figures(self.passes.learn(examples, self._objective), examples, when)

    def _figures(self, scores: torch.Tensor, examples: list[Example], when: str) -> Figures:
        figures = self._means([(scores, examples)])
        figures["grad_norm"] = self.optimizer.reduce_gradients()
        self._check_finite(f"The loss {when}", figures["loss"])
        self._check_finite(f"The gradient {when}", figures["grad_norm"])
        return figures

    def _score_references(self) -> None:
        """Precomputes DPO's reference margins with the initial weights, to need no second model."""
        # Any two epochs' worth of steps hold a whole epoch, and so every pair.
        coming = range(max(self._saved, 1), self.steps + 1)[: 2 * self.order.steps_per_epoch]
        pairs = {id(pair): pair for step in coming for pair in self.order.examples(step)}
        batches = [*self._batches(list(pairs.values())), *self._batches(self._held_out or [])]
        with self._progress("Reference", len(batches), 0) as advance:
            for batch in batches:
                found = margins(self.passes.score(batch)).tolist()
                for pair, margin in zip(batch, found, strict=True):
                    pair.reference_margin = margin
                advance("")

    def _evaluate(self, step: int) -> None:
        if self._held_out:
            batches = self._batches(self._held_out)
            figures = self._means((self.passes.score(batch), batch) for batch in batches)
            self._check_finite(f"The held-out loss after step {step}", figures["loss"])
            self._record({"step": step} | {f"eval_{name}": x for name, x in figures.items()})

    def _check_weights(self, step: int) -> None:
        """The last update may have made the weights diverge, and then they must not be saved."""
        self._learn(self.order.examples(step), f"after step {step}")
        self.optimizer.zero_grad()

    def _save(self, step: int) -> None:
        self._check_weights(step)
        epoch, index = divmod(step, self.order.steps_per_epoch)
        schedule = {"steps": self.steps, "learning_rate": self._peak}
        for name in ("min_learning_rate", "warmup_steps", "lr_scheduler"):
            schedule[name] = getattr(self._settings, name)
        position = {"epoch": epoch, "examples": index * self._settings.examples_per_step}
        state = State(step, self._began.isoformat(), self._identity, schedule, position)
        self._checkpoints.save(state, self.optimizer)
        self._saved = step
        if self._metrics:
            self._metrics.draw(self.headline)

    def _write_result(self) -> None:
        checkpoint = self._checkpoints.path(self.steps)
        result = self._checkpoints.scratch() / "result"
        if self._settings.lora_rank:
            write_adapter(self._plan, checkpoint, result)
        else:
            write_model(self._plan, checkpoint, result, self._scorer.dtype)
        with deferred_interrupt(STOP_SIGNALS):
            self._output.publish(result)
        shutil.rmtree(result.parent)

    def _batches(self, data: Dataset | list[Example]) -> Iterator[list[Example]]:
        size = self._settings.examples_per_step
        for first in range(0, len(data), size):
            yield [data[number] for number in range(first, min(first + size, len(data)))]

    def _means(self, scored: Iterable[tuple[torch.Tensor, list[Example]]]) -> Figures:
        sums, count = defaultdict[str, float](float), 0
        for scores, examples in scored:
            count += self._objective.count(examples)
            for name, value in self._objective.sums(scores.double(), examples).items():
                sums[name] += float(value)
        return {name: value / max(1, count) for name, value in sums.items()}

    def _record(self, figures: Figures) -> None:
        if self._metrics:
            self._metrics.add(figures)

    def _check_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise PolyrailError(
                f"{what} is {value}, so the run has stopped. {self._what_is_kept()} "
                "Resume with a lower learning_rate."
            )

    def _what_is_kept(self) -> str:
        last = self._checkpoints.path(self._saved)
        return f"{last} is kept." if self._saved else "Nothing is saved."


def _identity(kind: Kind, plan: Plan, data: Dataset) -> dict[str, Any]:
    """What must stay the same for a run to resume. Every random draw follows from the seed."""
    settings = plan.settings
    return {
        "kind": kind,
        "seed": settings.seed,
        "batch_size x gradient_accumulation_steps": settings.examples_per_step,
        "from_scratch": settings.from_scratch,
        "lora_rank": settings.lora_rank,
        "lora_alpha": settings.alpha,
        "lora_targets": list(settings.lora_targets),
        "checksum of the model": f"{plan.checksum():08x}",
        DATA_CHECKSUM: f"{data.checksum:08x}",
        READS_WHOLE_ROWS: True,
        "num_iterations": settings.num_iterations if kind == "grpo" else None,
    }


def _comparable(identity: dict[str, Any], last: State, data: Dataset) -> dict[str, Any]:
    """A run of the first release goes on, although more of its rows is read now."""
    if READS_WHOLE_ROWS in last.identity:
        return identity
    if data.was_misread:
        logger.warning(
            "This run began without the system prompts, thoughts or labels in its data. They are "
            "used from here on, so the data cannot be checked against the checkpoint."
        )
    skipped = {READS_WHOLE_ROWS, DATA_CHECKSUM if data.was_misread else None}
    return {name: value for name, value in identity.items() if name not in skipped}
