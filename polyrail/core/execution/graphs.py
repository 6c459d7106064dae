"""Graph capture: records a forward pass once, then replays it without the model's Python.

This cache serves recorders that see only the calls of ops, such as the CPU's, whose graphs are
lists of kernel calls. `device_graphs.py` has the one for CUDA graphs and their like. An op that the
device cannot record runs between two segments on every replay. Whatever cannot be captured
correctly runs eagerly, after one warning.
"""

import logging
import math
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from operator import is_
from typing import Any, NamedTuple, cast

from torch import Tensor

from polyrail.core.execution.op_calls import as_tensors, find_torch_call, routed_ops
from polyrail.core.execution.records import ModelInput
from polyrail.devices import Recorder
from polyrail.errors import first_line
from polyrail.models.batch import Batch
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Layer
from polyrail.ops import Op

logger = logging.getLogger(__name__)

MAX_GRAPHS = 32

Size = int | tuple[int, int]
"""A batch's number of tokens, with its number of sequences if that is smaller."""


class Padding(NamedTuple):
    """The rows that fill a step up to a size that is captured."""

    num_rows: int = 0
    is_sequences: bool = True
    """Whether each row is a sequence of its own. If not, attention never sees these rows."""


class Forwarded(NamedTuple):
    """Each has a row for every token of the step, and is valid until the next step."""

    hidden: Tensor
    logits: Tensor | None = None
    """If a graph has run the output head too."""
    tokens: Tensor | None = None
    """If it has also sampled as the step asks."""


class GraphCache:
    def __init__(self, model: Decoder, recorder: Recorder | None) -> None:
        self.recorder, self._model = recorder, model
        # Older plugins have neither attribute.
        self.ragged: bool = getattr(recorder, "ragged", False)
        self._records_torch: bool = getattr(recorder, "records_torch_calls", False)
        self.by_size: dict[Any, Any] = {}
        """The graphs of decoding steps, least recently used first."""
        self.max_padding = recorder.granularity - 1 if recorder else 0
        self.may_check = True
        """Whether a step may be run twice, to check a replay. Not if its sequences share blocks."""
        self._layers = [layer for layer in model.modules() if isinstance(layer, Layer)]
        self._warmed: set[tuple[Size, int]] = set()
        self._capturable: dict[Hashable, bool] = {}
        self._fallback = _FallbackWarning()
        self._head = self.replayed(model.logits, [layer.op for layer in self._layers])

    def forget(self) -> None:
        """Drops the graphs, once a weight that they read has moved."""
        self.by_size.clear()
        self._head = self.replayed(self._model.logits, [layer.op for layer in self._layers])

    def padded(self, num_seqs: int) -> int:
        return round_up(num_seqs, self.recorder.granularity if self.recorder else 1)

    def padding(self, step: ModelInput) -> Padding:
        num_tokens = len(step.token_ids)
        return Padding(self.padded(num_tokens) - num_tokens if step.decodes else 0)

    def run(self, step: ModelInput, batch: Batch) -> Forwarded:
        """The batch must have the step's `padding`."""
        use_graph = self.recorder and (step.decodes or (step.has_drafts and self.ragged))
        hidden: Tensor = self.forward(batch) if use_graph else self._model(batch)
        is_padded = hidden.shape[0] > len(step.token_ids)
        return Forwarded(hidden[: len(step.token_ids)] if is_padded else hidden)

    def forward(self, batch: Batch) -> Tensor:
        """A size runs eagerly the first time, is captured the second, and is replayed after."""
        tokens, num_seqs = batch.rows.host_query_starts[-1], len(batch.rows.host_lengths)
        size: Size = tokens if tokens == num_seqs else (tokens, num_seqs)
        graph: Graph | None = self.by_size.pop(size, None)
        if graph:
            self.by_size[size] = graph
            return graph.replay(batch)
        # A thread's first call may compile a kernel or set up a library, which cannot be captured.
        if (size, threading.get_ident()) in self._warmed and self._capturable.get(size):
            return self._capture(size, batch)
        self._warmed.add((size, threading.get_ident()))
        return self._run_eagerly(size, self._model, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        key = "logits", hidden.shape[0]
        if self._capturable.get(key) or not isinstance(self._head, _RepeatedCall):
            return cast(Tensor, self._head(hidden))
        return self._run_eagerly(key, self._model.logits, hidden)

    def replayed(self, function: Callable[..., Any], its_ops: Iterable[Op]) -> Callable[..., Any]:
        """Wraps a function of tensors, which is replayed for as long as it gets the very same ones.

        It may call only `its_ops` and make views. Its result is valid until the next step or call.
        """
        if (recorder := self.recorder) is None or recorder.granularity > 1:
            return function
        is_recordable = all(is_capturable(op, recorder) for op in its_ops)
        return _RepeatedCall(function, recorder, self._fallback) if is_recordable else function

    def _run_eagerly(self, key: Hashable, function: Callable[[Any], Tensor], given: Any) -> Tensor:
        """The first run for each key also finds out whether a capture would miss anything."""
        if key in self._capturable or self._records_torch or not self.recorder:
            self._capturable.setdefault(key, True)
            return function(given)
        result, missed = find_torch_call(partial(function, given), self._layers)
        self._capturable[key] = missed is None
        if missed:
            call = f"{type(self._model).__name__} calls torch's {missed}"
            self._fallback.warn(f"{call} outside its layers, which a graph would miss")
        return result

    def _capture(self, size: Size, batch: Batch) -> Tensor:
        assert self.recorder is not None
        uncaptured = [one for one in self._layers if not is_capturable(one.op, self.recorder)]
        graph = Graph(batch, self.recorder)
        try:
            graph.capture(self._model, uncaptured)
        except Exception as error:
            if graph.is_executing:  # the step itself has failed, and would fail eagerly too
                raise
            self._capturable[size], cause = False, first_line(error)
        else:
            self.by_size[size] = graph
            if len(self.by_size) > MAX_GRAPHS:
                del self.by_size[next(iter(self.by_size))]
            return graph.output

        def run_once(method: Callable[..., Any], *arguments: Any) -> Any:
            # A collective that has already run must not run again: the other ranks are past it.
            return graph.results.pop(0) if graph.results else method(*arguments)

        with routed_ops(uncaptured, run_once):
            hidden: Tensor = self._model(batch)
        self._fallback.warn(f"A graph capture failed ({cause})")
        return hidden


class Graph:
    """The forward pass for all batches of one shape, whose tensors lie in the same buffers."""

    def __init__(self, batch: Batch, recorder: Recorder) -> None:
        self._batch, self._recorder = batch, recorder
        self.segments: list[Callable[[], None]] = []
        self.results: list[Any] = []
        """What the calls between segments returned. Later segments read these tensors."""
        self.is_executing = self._is_recording = False

    def capture(self, model: Decoder, uncaptured: list[Layer[Any]]) -> None:
        """Also runs the batch, and leaves its result in `output`."""
        try:
            with routed_ops(uncaptured, self._call_between_segments):
                self._begin_segment()
                self.output: Tensor = model(self._batch)
                self._end_segment()
        finally:
            if self._is_recording:
                with suppress(Exception):  # the first error is the cause
                    self._recorder.end()

    def replay(self, batch: Batch) -> Tensor:
        self._batch.rows.host_query_starts[:] = batch.rows.host_query_starts  # `cross` shares it
        self._batch.rows.host_lengths[:] = batch.rows.host_lengths
        if self._batch.cross and batch.cross:
            self._batch.cross.host_lengths[:] = batch.cross.host_lengths
        for segment in self.segments:
            segment()
        return self.output

    def _begin_segment(self) -> None:
        self.is_executing = False
        self._recorder.begin()
        self._is_recording = True

    def _end_segment(self) -> None:
        self._is_recording = False
        self.segments.append(self._recorder.end())
        self.is_executing = True
        self.segments[-1]()

    def _call_between_segments(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._end_segment()
        self.results.append(result := method(*arguments))
        self.segments.append(partial(_call_into, result, method, arguments))
        self._begin_segment()
        return result


class _FallbackWarning:
    _is_given = False

    def warn(self, cause: str) -> None:
        if not self._is_given:
            logger.warning("%s. Such steps run without graphs, which is slower.", cause)
        self._is_given = True


class _RepeatedCall:
    def __init__(
        self, function: Callable[..., Any], recorder: Recorder, fallback: _FallbackWarning
    ) -> None:
        self._function, self._recorder, self._fallback = function, recorder, fallback
        self._given: tuple[Tensor, ...] = ()
        self._failure: str | None = None

    def __call__(self, *given: Tensor) -> Any:
        if not (self._failure or (self._given and all(map(is_, given, self._given)))):
            try:
                self._record(given)
            except Exception as error:
                self._failure = f"A graph capture failed ({first_line(error)})"
        if self._failure:
            result = self._function(*given)  # if the call itself is at fault, it raises here
            self._fallback.warn(self._failure)
            return result
        self._replay()
        return self._result

    def _record(self, given: tuple[Tensor, ...]) -> None:
        self._given = ()
        self._recorder.begin()
        try:
            self._result = self._function(*given)
        finally:
            self._replay = self._recorder.end()
        self._given = given


def round_up(size: int, unit: int) -> int:
    """To a multiple of the unit, or to a power of two if that is smaller."""
    return min(1 << (size - 1).bit_length(), math.ceil(size / unit) * unit)


def is_capturable(op: Op, recorder: Recorder) -> bool:
    inner = (field for field in vars(op).values() if isinstance(field, Op))
    return recorder.accepts(op) and all(is_capturable(one, recorder) for one in inner)


def _call_into(recorded: Any, method: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    for target, result in zip(as_tensors(recorded), as_tensors(method(*arguments)), strict=True):
        target.copy_(result)
