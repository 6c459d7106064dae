"""Records a forward pass once, then replays it without the model's Python.

The device records stretches of the ops that it accepts. Any other op ends the stretch, and is
called again between the two segments on every replay.
"""

import math
import threading
from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from typing import Any

from torch import Tensor, nn

from polyrail.devices import Recorder
from polyrail.models.batch import Batch
from polyrail.models.layers.basic import Layer
from polyrail.ops import Op

KEPT_RECORDINGS = 32

Size = int | tuple[int, int]
"""A batch's tokens, with its sequences if they are fewer."""


class Recordings:
    """Runs the model on batches whose sizes recur, by replay if it can."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self._model, self._recorder = model, recorder
        self.ragged: bool = getattr(recorder, "ragged", False)  # an older plugin does not say
        self._warmed: set[tuple[Size, int]] = set()
        self.by_size: dict[Size, Recording] = {}  # least recently used first

    def padded(self, sequences: int) -> int:
        unit = self._recorder.granularity
        return min(1 << (sequences - 1).bit_length(), math.ceil(sequences / unit) * unit)

    def forward(self, batch: Batch) -> Tensor:
        tokens, sequences = batch.rows.host_query_starts[-1], len(batch.rows.host_lengths)
        size: Size = tokens if tokens == sequences else (tokens, sequences)
        thread = threading.get_ident()
        if size not in self.by_size and (size, thread) not in self._warmed:
            # A thread's first call may compile a kernel or set up a library: not to be recorded.
            self._warmed.add((size, thread))
            hidden: Tensor = self._model(batch)
            return hidden
        if recording := self.by_size.pop(size, None):
            recording.replay(batch)
        else:
            recording = Recording(self._model, batch, self._recorder)
        self.by_size[size] = recording
        if len(self.by_size) > KEPT_RECORDINGS:
            del self.by_size[next(iter(self.by_size))]
        return recording.output


class Recording:
    """The forward pass for all batches of one shape, whose tensors lie in the same buffers."""

    def __init__(self, model: nn.Module, batch: Batch, recorder: Recorder) -> None:
        """Leaves the batch's result in `output`."""
        self._batch = batch
        self._recorder = recorder
        self._segments: list[Callable[[], None]] = []
        layers = [layer for layer in model.modules() if isinstance(layer, Layer)]
        outsiders = {layer: layer.op for layer in layers if not _fits(layer.op, recorder)}
        recorder.begin()
        try:
            for layer, op in outsiders.items():
                layer.op = _Outsider(op, self._call_between_segments)
            self.output: Tensor = model(batch)
        finally:
            for layer, op in outsiders.items():
                layer.op = op
            last = recorder.end()
        self._append(last)

    def replay(self, batch: Batch) -> Tensor:
        self._batch.rows.host_query_starts[:] = batch.rows.host_query_starts  # `cross` shares it
        self._batch.rows.host_lengths[:] = batch.rows.host_lengths
        if self._batch.cross and batch.cross:
            self._batch.cross.host_lengths[:] = batch.cross.host_lengths
        for segment in self._segments:
            segment()
        return self.output

    def _append(self, segment: Callable[[], None]) -> None:
        self._segments.append(segment)
        segment()

    def _call_between_segments(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self._append(self._recorder.end())
            result = method(*arguments)
        finally:
            self._recorder.begin()
        self._segments.append(partial(_call_into, result, method, arguments))
        return result


def repeated(
    function: Callable[..., Tensor], its_ops: Iterable[Op], recorder: Recorder | None
) -> Callable[..., Tensor]:
    """`function` of tensors, replayed for as long as it is given the very same ones.

    It holds only those ops and views, and its result is valid until the next step or call.
    """
    cheap = recorder and recorder.granularity == 1 and all(_fits(op, recorder) for op in its_ops)
    return _LastCall(function, recorder) if recorder and cheap else function


class _LastCall:
    def __init__(self, function: Callable[..., Tensor], recorder: Recorder) -> None:
        self._function, self._recorder = function, recorder
        self._given: tuple[Tensor, ...] = ()

    def __call__(self, *given: Tensor) -> Tensor:
        if not (self._given and all(map(is_, given, self._given))):
            self._given = ()
            self._recorder.begin()
            try:
                self._result = self._function(*given)
            finally:
                self._replay = self._recorder.end()
            self._given = given
        self._replay()
        return self._result


def _fits(op: Op, recorder: Recorder) -> bool:
    inner = (fact for fact in vars(op).values() if isinstance(fact, Op))
    return recorder.accepts(op) and all(_fits(one, recorder) for one in inner)


class _Outsider:
    """Stands in for an op that cannot be recorded, and routes its calls."""

    def __init__(self, op: Op, route: Callable[..., Any]) -> None:
        self._op, self._route = op, route

    def __call__(self, *arguments: Any) -> Any:
        return self._route(self._op, *arguments)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._op, name)
        return partial(self._route, member) if callable(member) else member


def _call_into(recorded: Any, method: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Later segments read the tensors that the first call returned, so results go there."""
    for target, result in zip(_tensors(recorded), _tensors(method(*arguments)), strict=True):
        target.copy_(result)


def _tensors(result: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else result or ()
