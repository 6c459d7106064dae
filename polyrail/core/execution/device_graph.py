"""One captured step on an accelerator, whose recorder sees every torch call.

Calls that cannot be captured run between the graph's segments. Capturing executes nothing, so a
failure leaves no step half done and no rank ahead of the others.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from polyrail.core.execution.op_calls import as_tensors, routed_ops
from polyrail.devices import Recorder
from polyrail.models.batch import Batch
from polyrail.models.layers.basic import Layer
from polyrail.ops import AttentionMetadata

Outputs = tuple[Tensor, ...]


class SharedBuffers:
    """Tensors that outlive a segment. Graphs run one at a time, so all sizes share them."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def hold(self, name: Hashable, values: Tensor, num_rows: int) -> Tensor:
        """Copies the values to the start of a buffer, and returns `num_rows` rows of that."""
        key = name, values.shape[1:], values.dtype
        if (buffer := self._buffers.get(key)) is None or len(buffer) < num_rows:
            buffer = self._buffers[key] = values.new_zeros(num_rows, *values.shape[1:])
        buffer[: len(values)].copy_(values)
        return buffer[:num_rows]


@dataclass(frozen=True)
class PerStep:
    """Stands for attention metadata whose shape differs from one replay to the next.

    It is not a tensor, so a model that uses it anywhere but in attention raises a `TypeError` or an
    `AttributeError`, and cannot be captured wrongly.
    """

    read: Callable[[Batch], Any]


class EagerCall(NamedTuple):
    """A call between two segments."""

    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: Tensor | Outputs | None
    token_arguments: frozenset[int]
    """For attention: the arguments with a row for each token, from which the padding is cut."""

    def run(self, batch: Batch) -> Any:
        num_tokens = batch.rows.host_query_starts[-1]
        return self.method(
            *(
                one[:num_tokens] if index in self.token_arguments else _resolved(one, batch)
                for index, one in enumerate(self.arguments)
            )
        )

    def __call__(self, batch: Batch) -> None:
        results = as_tensors(self.run(batch))
        for target, result in zip(as_tensors(self.result), results, strict=True):
            target[: len(result)].copy_(result)


class DeviceGraph:
    def __init__(
        self,
        function: Callable[[Batch], Outputs],
        eager_layers: list[Layer[Any]],
        buffers: SharedBuffers,
        is_piecewise: bool,
    ) -> None:
        """A piecewise graph leaves attention out, so it serves any division into sequences."""
        self._function, self._eager_layers, self._buffers = function, eager_layers, buffers
        self._is_piecewise = is_piecewise
        self._eager_results: list[Any] = []
        self.segments: list[Callable[[], None]] = []
        self._eager_calls: list[EagerCall] = []

    @property
    def num_segments(self) -> int:
        """It is known once the graph has been warmed up."""
        return len(self._eager_results) + 1

    def warm_up(self, batch: Batch) -> Outputs:
        """Runs the step eagerly, which compiles its kernels and allocates the shared buffers."""

        def run(method: Callable[..., Any], *arguments: Any) -> Any:
            call = self._prepare_call(batch, method, arguments, None)
            result = call.run(batch)
            held = tuple(
                self._buffers.hold((len(self._eager_results), index), one, len(batch.ids))
                for index, one in enumerate(as_tensors(result))
            )
            self._eager_results.append(held[0] if isinstance(result, Tensor) else held or None)
            return self._eager_results[-1]

        with routed_ops(self._eager_layers, run):
            self.outputs = self._forward(batch)
        return self.outputs

    def capture(self, batch: Batch, recorder: Recorder) -> None:
        """Takes the batch of the warm-up."""

        is_recording = False

        def split(method: Callable[..., Any], *arguments: Any) -> Any:
            nonlocal is_recording
            result = self._eager_results[len(self._eager_calls)]
            self._eager_calls.append(self._prepare_call(batch, method, arguments, result))
            is_recording = False
            self.segments.append(recorder.end())
            recorder.begin()
            is_recording = True
            return result

        recorder.begin()
        is_recording = True
        try:
            with routed_ops(self._eager_layers, split):
                self.outputs = self._forward(batch)
        except BaseException:
            if is_recording:
                with suppress(Exception):  # the first error is the cause
                    recorder.end()
            raise
        self.segments.append(recorder.end())
        del self._function  # It refers to this graph's owner, and a cycle would outlive `close`.

    def replay(self, batch: Batch) -> Outputs:
        for segment, eager_call in zip(self.segments, self._eager_calls, strict=False):
            segment()
            eager_call(batch)
        self.segments[-1]()
        return self.outputs

    def _forward(self, batch: Batch) -> Outputs:
        outputs = self._function(_with_per_step_metadata(batch) if self._is_piecewise else batch)
        hold = partial(self._buffers.hold, num_rows=len(batch.ids))
        return tuple(hold(("output", index), one) for index, one in enumerate(outputs))

    def _prepare_call(
        self, batch: Batch, method: Callable[..., Any], arguments: tuple[Any, ...], result: Any
    ) -> EagerCall:
        if not any(isinstance(one, AttentionMetadata) for one in arguments):
            return EagerCall(method, arguments, result, frozenset())
        caches = set(map(id, (batch.caches or {}).values()))
        # Without these copies, every graph would keep the queries, keys and values of every layer.
        held = {
            index: self._buffers.hold(("argument", index), one, len(one))
            for index, one in enumerate(arguments)
            if isinstance(one, Tensor)
            and not isinstance(one, nn.Parameter)
            and id(one) not in caches
        }
        arguments = tuple(held.get(index, one) for index, one in enumerate(arguments))
        return EagerCall(method, arguments, result, frozenset(held))


def _with_per_step_metadata(batch: Batch) -> Batch:
    def metadata(side: str) -> Any:
        if (own := getattr(batch, side)) is None:
            return None
        stand_ins: dict[str, Any] = {
            field.name: PerStep(partial(_read_field, side, field.name))
            for field in fields(own)
            if getattr(own, field.name) is not None
        }
        return replace(own, **stand_ins)

    paging: dict[Any, Any] = {
        layer: tuple(PerStep(partial(_read_paging, layer, index)) for index in range(len(tensors)))
        for layer, tensors in batch.paging.items()
    }
    return replace(batch, rows=metadata("rows"), cross=metadata("cross"), paging=paging)


def _read_field(side: str, name: str, batch: Batch) -> Any:
    return getattr(getattr(batch, side), name)


def _read_paging(layer: nn.Module, index: int, batch: Batch) -> Tensor:
    return batch.paging[layer][index]


def _resolved(argument: Any, batch: Batch) -> Any:
    if isinstance(argument, AttentionMetadata):
        values = {name: _resolved(value, batch) for name, value in vars(argument).items()}
        return AttentionMetadata(**values)
    return argument.read(batch) if isinstance(argument, PerStep) else argument
