"""What devices have in common when torch drives them through a module like `torch.cuda`."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from statistics import median
from typing import Any, ClassVar

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.contract import TIMED_CALLS, Claim, Device
from polyrail.gc_pause import gc_paused
from polyrail.ops import Op
from polyrail.ops.collectives import Collective

_ONE_CAPTURE = threading.Lock()
"""torch allows one at a time in a process."""
BATCH_TOKENS = ((60 * 2**30, 8192), (14 * 2**30, 2048))
"""The token budget of a card with at least so much memory. Larger cards are also faster, so their
steps can be larger without keeping the decoding sequences waiting for longer."""
EVICTION_BYTES = 2**28
"""More than any card's L2 cache holds."""


class Accelerator(Device):
    """A subclass names its torch device type, and adds a probe and kernels."""

    torch_type: ClassVar[str]
    graph_class: ClassVar[str | None] = None
    """As in `CUDAGraph`. Steps are captured if the installed torch has it."""

    checks_kernels = warms_up = True

    @classmethod
    def cards(cls) -> int:
        return int(getattr(torch, cls.torch_type).device_count())

    def __init__(self, claim: Claim) -> None:
        self.runtime: Any = getattr(torch, self.torch_type)
        if (index := claim.card) is None:
            index = self.runtime.current_device()
        else:
            self.runtime.set_device(index)
        self.torch_device = torch.device(self.torch_type, index)
        card = self.runtime.get_device_properties(index)
        self.description, self.total_memory = card.name, getattr(card, "total_memory", 0)
        self.batch_tokens = next(
            (n for least, n in BATCH_TOKENS if self.total_memory >= least), self.batch_tokens
        )
        self.has_queue = hasattr(self.runtime, "Event")
        if self.graph_class and hasattr(self.runtime, self.graph_class):
            self.recorder = GraphRecorder(self.runtime, getattr(self.runtime, self.graph_class))

    def activate(self) -> None:
        self.runtime.set_device(self.torch_device.index)

    def free_memory(self) -> int:
        self.runtime.empty_cache()
        return int(self.runtime.mem_get_info(self.torch_device.index)[0])

    def peak_memory(self, call: Callable[[], object]) -> int:
        # torch's allocator keeps what it has once taken, until `free_memory` empties its cache.
        self.runtime.empty_cache()
        call()
        self.synchronize()
        least_free = int(self.runtime.mem_get_info(self.torch_device.index)[0])
        return max(0, self.free_memory() - least_free)

    def measure(self, call: Callable[[], object]) -> float:
        if not hasattr(getattr(self.runtime, "Event", None), "elapsed_time"):
            return super().measure(call)
        # A real step finds none of its weights in the L2 cache. Clearing this also keeps the device
        # busy while the host launches the call, so the events time the device alone.
        eviction = torch.empty(EVICTION_BYTES, dtype=torch.int8, device=self.torch_device)
        spans = [
            [self.runtime.Event(enable_timing=True) for _ in range(2)] for _ in range(TIMED_CALLS)
        ]
        for start, end in spans:
            for _ in range(4):
                eviction.zero_()
            start.record()
            call()
            end.record()
        self.synchronize()
        return float(median(start.elapsed_time(end) for start, end in spans)) / 1e3

    def new_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # A vendor's attention may give an unwritten slot a weight of zero, which hides no NaN.
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)

    def stage(self, host: Tensor) -> Tensor:
        # torch recycles pinned memory only after the copy out of it has run.
        return host.pin_memory()

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        if not self.has_queue:
            return super().download(tensors)
        copies = [
            self.stage(torch.empty(one.shape, dtype=one.dtype, device="cpu")) for one in tensors
        ]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        copied = self.runtime.Event()
        copied.record()

        def wait() -> list[Any]:
            copied.synchronize()
            return [copy.tolist() for copy in copies]

        return wait

    def synchronize(self) -> None:
        self.runtime.synchronize(self.torch_device.index)

    def close(self) -> None:
        if isinstance(self.recorder, GraphRecorder):
            self.recorder.release()
        self.recorder = None
        self.runtime.empty_cache()


class GraphRecorder:
    """A `Recorder` on the runtime's graphs, which all draw on one pool of memory."""

    granularity = 16
    ragged = False  # attention chooses its kernel by the shape
    records_torch_calls = True

    def __init__(self, runtime: Any, graph_class: Callable[[], Any]) -> None:
        self._runtime, self._graph_class = runtime, graph_class
        self._first: Any = None
        self._graphs: list[Any] = []
        """Even those that failed or are unused. Ending one frees the cuBLAS workspace of all."""

    def accepts(self, op: Op) -> bool:
        return op.capturable or (isinstance(op, Collective) and op.device.captures_collectives)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Runs on the capture's stream, since libraries allocate on a stream's first use."""
        stream: Any = self._options.get("stream")
        if not hasattr(stream, "wait_stream"):
            yield
            return
        current = self._runtime.current_stream()
        stream.wait_stream(current)
        try:
            with self._runtime.stream(stream):
                yield
        finally:
            current.wait_stream(stream)

    def begin(self) -> None:
        self._graphs.append(graph := self._graph_class())
        pool = self._first and self._first.pool()
        with ExitStack() as capture:
            capture.enter_context(_ONE_CAPTURE)
            # Collecting another engine's graph now would spoil the capture.
            capture.enter_context(gc_paused())
            if hasattr(self._runtime, "set_stream"):
                # If a capture fails, torch leaves the thread on the capture's stream.
                capture.callback(self._runtime.set_stream, self._runtime.current_stream())
            capture.enter_context(self._runtime.graph(graph, pool=pool, **self._options))
            self._capture = capture.pop_all()

    def end(self) -> Callable[[], None]:
        self._capture.close()
        self._first = self._first or self._graphs[-1]
        replay: Callable[[], None] = self._graphs[-1].replay
        return replay

    def release(self) -> None:
        """Ends every graph now, whoever still refers to it. None may be replayed afterwards."""
        graphs, self._graphs, self._first = self._graphs, [], None
        for graph in graphs:
            with suppress(Exception):  # a device that has failed refuses this too
                graph.reset()

    @cached_property
    def _options(self) -> dict[str, Any]:
        known = inspect.signature(self._runtime.graph).parameters
        options: dict[str, Any] = {}
        if "stream" in known:  # libraries keep a workspace for each stream, in the graphs' pool
            options["stream"] = self._runtime.Stream()
        if "capture_error_mode" in known:  # so that other threads may go on using the device
            options["capture_error_mode"] = "thread_local"
        return options


class ServedByTorch(Op):
    """On an accelerator these references are already the vendor's library, or a few small calls."""

    @property
    def provider(self) -> str:
        return "torch"


class Linear(ServedByTorch, ops.Linear):
    extensions = ("variant",)


class Embed(ServedByTorch, ops.Embed): ...


class RopeAngles(ServedByTorch, ops.RopeAngles): ...


class Add(ServedByTorch, ops.Add): ...


class Scale(ServedByTorch, ops.Scale): ...


class LogSoftmax(ServedByTorch, ops.LogSoftmax): ...


class TopK(ServedByTorch, ops.TopK): ...


class EditLogits(ServedByTorch, ops.EditLogits): ...


class ApplyPenalties(ServedByTorch, ops.ApplyPenalties): ...


class Argmax(ServedByTorch, ops.Argmax): ...


class LogProbs(ServedByTorch, ops.LogProbs): ...


TORCH_KERNELS: tuple[type[Op], ...] = tuple(ServedByTorch.__subclasses__())
"""The last tier of a device's kernels, so that these ops are not reported as fallbacks."""
