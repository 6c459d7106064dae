"""Chooses, captures and checks the graphs of an accelerator.

A decoding step is one graph, which holds the output head and the sampler too. Steps with prompts or
drafts are captured piecewise, around their attention, and so are all steps if the attention kernel
cannot be captured. Recurrent layers depend on how a step divides into sequences, so they count as
attention here.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

from polyrail import ops
from polyrail.core.execution.buffers import Buffer
from polyrail.core.execution.device_graph import DeviceGraph, Outputs, SharedBuffers
from polyrail.core.execution.graphs import Forwarded, GraphCache, Padding, is_capturable, round_up
from polyrail.core.execution.records import ModelInput
from polyrail.core.execution.replay_check import ReplayCheck
from polyrail.core.options import EngineOptions
from polyrail.devices import Device, Recorder
from polyrail.errors import first_line, is_out_of_memory
from polyrail.models.batch import Batch
from polyrail.models.decoder import Decoder
from polyrail.ops.recurrent import Recurrent

Kind = Literal["greedy", "random", "piecewise"]
"""The first two are whole decoding steps, named after the sampler that ends them."""

MAX_PIECEWISE_TOKENS = 512
"""A larger step keeps the device busy for longer than the host takes to launch it."""
PIECEWISE_GRANULARITY = 64

_segments_in_use: WeakKeyDictionary[Device, int] = WeakKeyDictionary()


class DeviceGraphCache(GraphCache):
    def __init__(
        self,
        model: Decoder,
        recorder: Recorder,
        registry: ops.OpRegistry,
        all_ranks: Callable[[bool], bool],
        options: EngineOptions,
    ) -> None:
        """`all_ranks` tells whether a condition holds on every tensor-parallel rank."""
        super().__init__(model, recorder)
        self._device: Device = registry.device
        self._all_ranks, self._buffers = all_ranks, SharedBuffers()
        self._piecewise_unit = max(recorder.granularity, PIECEWISE_GRANULARITY)
        self.max_padding = self._piecewise_unit - 1
        attention = [one for one in self._layers if isinstance(one.op, ops.Attention | Recurrent)]
        eager = [one for one in self._layers if not is_capturable(one.op, recorder)]
        self._eager_layers = {False: eager, True: list(dict.fromkeys(eager + attention))}
        cached = {layer for block in model.cached_layers() for layer in block}
        self._captures_attention = cached.union(model.recurrent_layers()).isdisjoint(eager)

        # A pipeline's first stage has the head, and its last has the hidden states.
        self._has_head = options.pp == 1
        samplers = {"greedy": registry.bind(ops.Argmax()), "random": registry.bind(ops.Sample())}
        self._samplers: dict[str, Any] = {
            kind: op for kind, op in samplers.items() if self._has_head and recorder.accepts(op)
        }
        max_rows = options.max_batch_size + self.max_padding
        self._settings = Buffer((max_rows, 5), self._device, torch.float32)
        self.by_kind: dict[Kind, dict[int, DeviceGraph]] = {
            "greedy": {},
            "random": {},
            "piecewise": {},
        }
        self.by_size = self.by_kind[self._decode_kind]
        self._stopped: set[Kind] = set()
        """No more graphs of these kinds are captured."""
        self._too_large: set[tuple[Kind, int]] = set()
        """The graphs whose capture ran out of memory. Smaller ones may still fit."""
        self._check: ReplayCheck | None = None
        if options.check_kernels and self._device.checks_kernels:
            self._check = ReplayCheck(self._device, model, self._layers, all_ranks)
            for kind in self.by_kind:
                if failure := self._check.recall(kind):
                    self._stop(kind, failure)

    @property
    def _decode_kind(self) -> Kind:
        return "greedy" if self._captures_attention else "piecewise"

    def forget(self) -> None:
        super().forget()
        for graphs in self.by_kind.values():
            graphs.clear()

    def padded(self, num_seqs: int) -> int:
        return (
            super().padded(num_seqs) if self._captures_attention else self.piecewise_size(num_seqs)
        )

    def piecewise_size(self, num_tokens: int) -> int:
        return round_up(num_tokens, self._piecewise_unit)

    def padding(self, step: ModelInput) -> Padding:
        kind, size = self._choose(step) or (None, len(step.token_ids))
        return Padding(size - len(step.token_ids), is_sequences=kind != "piecewise")

    def run(self, step: ModelInput, batch: Batch) -> Forwarded:
        if (chosen := self._choose(step)) is None:
            return Forwarded(self._model(batch))
        kind, size = chosen
        settings = None
        if kind == "random":
            assert step.sampling is not None
            values = [value for row in step.sampling.settings for value in row]
            settings = self._settings.upload(values + [0] * (5 * size - len(values)))
        if (graph := self.by_kind[kind].get(size)) is None:
            outputs = self._capture_step(kind, batch, settings)
        elif self._check and kind in self._check.pending:
            outputs = self._replay_checked(kind, graph, batch, settings)
        else:
            outputs = graph.replay(batch)
        hidden, logits, tokens = (*(one[: len(step.token_ids)] for one in outputs), None, None)[:3]
        assert hidden is not None
        is_drawn = _wanted_sampler(step) == kind and not step.beams
        return Forwarded(hidden, logits, tokens if is_drawn else None)

    def _choose(self, step: ModelInput) -> tuple[Kind, int] | None:
        """Returns the kind and size of the graph that will run the step, or None to run eagerly."""
        num_tokens, decodes, kinds = len(step.token_ids), step.decodes, list[Kind]()
        if self.recorder is None or (num_tokens > MAX_PIECEWISE_TOKENS and not decodes):
            return None
        if decodes and _wanted_sampler(step) == "random" and self._captures_attention:
            kinds += ["random"] if "random" in self._samplers else []
        kinds.append(self._decode_kind if decodes else "piecewise")
        for kind in kinds:
            size = self.padded(num_tokens) if decodes else self.piecewise_size(num_tokens)
            may_capture = kind not in self._stopped and (kind, size) not in self._too_large
            if size in self.by_kind[kind] or may_capture:
                return kind, size
            if kind != "random" and (larger := [n for n in self.by_kind[kind] if n > size]):
                return kind, min(larger)
        return None

    def _step(self, kind: Kind, settings: torch.Tensor | None, batch: Batch) -> Outputs:
        """What a graph holds: the hidden states, and perhaps the logits and the tokens too."""
        hidden = self._model(batch)
        if kind == "piecewise" or not self._has_head:
            return (hidden,)
        logits = self._model.logits(hidden)
        return hidden, logits, *self._sample(kind, logits, settings)

    def _sample(self, kind: Kind, logits: torch.Tensor, settings: torch.Tensor | None) -> Outputs:
        if (sample := self._samplers.get(kind)) is None:
            return ()
        return (sample(logits) if settings is None else sample(logits, settings),)

    def _run_plainly(self, kind: Kind, batch: Batch, settings: torch.Tensor | None) -> Outputs:
        return self._step(kind, settings, _without_padding(batch) if kind == "piecewise" else batch)

    def _capture_step(self, kind: Kind, batch: Batch, settings: torch.Tensor | None) -> Outputs:
        """The warm-up is the step itself, so its outputs stand whatever becomes of the capture."""
        assert self.recorder is not None
        is_piecewise, function = kind == "piecewise", partial(self._step, kind, settings)
        graph = DeviceGraph(function, self._eager_layers[is_piecewise], self._buffers, is_piecewise)
        try:
            with getattr(self.recorder, "warming_up", nullcontext)():
                outputs = graph.warm_up(batch)
        except (TypeError, AttributeError) as error:
            outputs = self._run_plainly(kind, batch, settings)  # a real fault raises again here
            name, cause = type(self._model).__name__, first_line(error)
            self._stop(kind, f"{name} reads attention metadata outside attention ({cause})")
            return outputs

        in_use = _segments_in_use.get(self._device, 0) + graph.num_segments
        if in_use > (self._device.max_graph_segments or math.inf):
            self._stopped.add(kind)  # Later steps are padded to a size that has a graph.
            return outputs
        failure, size, may_go_on = None, len(batch.ids), True
        try:
            graph.capture(batch, self.recorder)
        except Exception as error:
            failure, may_go_on = first_line(error), is_out_of_memory(error)
        # If one rank replayed while another did not, their collectives would not match.
        if self._all_ranks(failure is None):
            self.by_kind[kind][size], _segments_in_use[self._device] = graph, in_use
        elif self._all_ranks(may_go_on):
            self._too_large.add((kind, size))
            self._fallback.warn(f"The graph for {size} tokens does not fit in memory")
        else:
            self._stop(kind, f"A graph capture failed ({failure or 'on another rank'})")
        return outputs

    def _replay_checked(
        self, kind: Kind, graph: DeviceGraph, batch: Batch, settings: torch.Tensor | None
    ) -> Outputs:
        assert self._check is not None
        run_eagerly = partial(self._run_plainly, kind, batch, settings)
        if not self.may_check:
            return run_eagerly()

        def expected(replayed: Outputs) -> Outputs:
            # Tokens come from the replay's own logits, since a near tie could go either way.
            tokens = self._sample(kind, replayed[1], settings) if len(replayed) > 1 else ()
            return *run_eagerly()[:2], *tokens

        num_rows = batch.rows.host_query_starts[-1]
        if failure := self._check.run(kind, partial(graph.replay, batch), expected, num_rows):
            self.by_kind[kind].clear()
            self._stop(kind, failure)
            return run_eagerly()
        return graph.replay(batch)

    def _stop(self, kind: Kind, cause: str) -> None:
        self._stopped.add(kind)
        self._fallback.warn(cause)


def _wanted_sampler(step: ModelInput) -> Kind | None:
    """A graph can sample only if it is to sample every row, from logits that need no edits."""
    sampling = step.sampling
    if not sampling or sampling.edits_logits or len(step.logit_rows) != len(step.token_ids):
        return None
    if step.logit_rows != sorted(step.logit_rows):
        return None
    return "greedy" if sampling.is_greedy else "random"


def _without_padding(batch: Batch) -> Batch:
    rows = slice(batch.rows.host_query_starts[-1])
    return replace(
        batch,
        ids=batch.ids[rows],
        positions=batch.positions[rows],
        marks={name: values[rows] for name, values in batch.marks.items()},
        handed=None if batch.handed is None else batch.handed[rows],
    )
