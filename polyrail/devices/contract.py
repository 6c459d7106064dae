"""All that the engine asks of a device: a few facts, kernels and, if it likes, a recorder."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import pluggy
import torch

from polyrail.devices.identity import software_identity
from polyrail.devices.store import DeviceStore
from polyrail.devices.tuning import Tuner
from polyrail.ops import Op, OpRegistry

CONTRACT_VERSION = 1
TIMED_CALLS = 7

hookspec = pluggy.HookspecMarker("polyrail")
hookimpl = pluggy.HookimplMarker("polyrail")


@dataclass(frozen=True)
class Probe:
    available: bool
    detail: str
    """What was found, or why nothing was."""


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What the user allows a device to take."""

    threads: int | None = None
    card: int | None = None
    """Among the visible ones. By default, the runtime's current card."""
    rank: int = 0
    ranks: int = 1
    """This process is one of so many on the host, which share its cores and memory."""
    launched: bool = False
    """Whether torchrun or mpirun started it, and so may have bound it to cores already."""


class Recorder(Protocol):
    """Records calls of ops, one segment at a time. Recording runs nothing.

    A recording may reuse the memory of any tensor that is gone by the time that it is made.

    A recorder may also have `warming_up()`, a context for the eager run that precedes a recording,
    and `release()`, which ends all its recordings.
    """

    granularity: int
    """Batches are padded to a multiple of this (small ones to a power of two), to record fewer.
    1 says that recording is cheap, and then the output head and sampling are recorded too."""
    ragged: bool
    """Whether a recording holds however its rows divide among its sequences. If so, the steps
    that check drafts are recorded too, without padding."""
    records_torch_calls: bool
    """Whether it also records calls of torch that a model makes outside its ops, as CUDA graphs
    do. If not, a forward pass that makes such a call is never recorded. By default, false."""

    def accepts(self, op: Op) -> bool:
        """Whether it sees all that the op's calls do. If not, they run between segments."""

    def begin(self) -> None: ...

    def end(self) -> Callable[[], None]:
        """What replays the calls since `begin`, over the same buffers."""


class Device(ABC):
    name: ClassVar[str]
    """What users give as `--device`."""
    contract_version: ClassVar[int]
    """The `CONTRACT_VERSION` that the plugin was written for, as a literal. Older ones load."""
    priority: ClassVar[int] = 1
    """`auto` takes the available device with the highest."""
    visibility: ClassVar[str] = ""
    """The vendor's variable that hides cards."""

    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
    """A checkpoint of any other type runs in the first of these."""
    block_size: int = 16
    cache_share: float = 0.8
    """The part of the free memory that the KV cache takes by default."""
    total_memory: int = 0
    """The bytes that `memory_utilization` is a share of. If 0, they are those free at the start."""
    cheap_rows: int = 64
    """A step of more tokens than about this is bound by arithmetic, so it gets no drafts."""
    has_queue: bool = False
    """Whether calls only queue work, and `stage` and `download` wait for none of it. If so, the
    engine prepares the next step while this one runs."""
    checks_kernels: bool = False
    """Whether each kernel is checked against its reference when it first meets a card."""
    warms_up: bool = False
    """Whether the engine runs dummy steps at start: to size the KV cache, to compile and tune the
    kernels, and to capture the graphs."""
    batch_tokens: int = 1024
    """The default of `max_batch_tokens`."""
    max_graph_segments: int | None = None
    """The most recorded segments that may exist at once, over all models."""
    captures_collectives: bool = False
    """Whether the recorder can record the calls of `collective_backend`."""
    collective_backend: str
    """As torch.distributed names it."""
    torch_device: torch.device
    description: str
    recorder: Recorder | None = None

    @classmethod
    @abstractmethod
    def probe(cls) -> Probe:
        """Looks for the hardware, quickly and without claiming it."""

    @classmethod
    def cards(cls) -> int | None:
        """How many are visible. None if there is no choice, and all ranks share the device."""
        return None

    def __init__(self, claim: Claim) -> None:  # noqa: B027
        """Claims the hardware."""

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that can still be allocated."""

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of the values between ops, when weights are `dtype`."""
        return dtype

    def torch_is_slow_in(self, dtype: torch.dtype) -> bool:
        """Whether torch only emulates matmuls in `dtype`. Training then uses the kernels'."""
        return False

    def kernels(self) -> Sequence[type[Op]]:
        """Subclasses of op contracts, best first. Any other op runs on its reference."""
        return ()

    def activate(self) -> None:  # noqa: B027
        """Called before each step, which any thread may run."""

    def confined(self) -> AbstractContextManager[object]:
        """Keeps the calling thread to this rank's part of the host, while it loads or steps."""
        return nullcontext()

    def new_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised, so that host memory is only touched as blocks come into use."""
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def stage(self, host: torch.Tensor) -> torch.Tensor:
        """The same values, where a copy to the device need not be waited for."""
        return host

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all queued work. Only measurements call it."""

    def close(self) -> None:  # noqa: B027
        """Gives back what `__init__` claimed."""

    def upload(self, values: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        host = torch.tensor(values, dtype=dtype, device="cpu")
        return self.stage(host).to(self.torch_device, non_blocking=True)

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[Any]]:
        """Starts to copy tensors to the host. The function that it returns gives them as lists.

        That function waits for the copies, and for no work that is queued after them.
        """
        values = [tensor.tolist() for tensor in tensors]
        return lambda: values

    def identity(self) -> dict[str, str]:
        """What the verdicts of checks and the choices of tuning hold for.

        A plugin adds the versions of its driver and libraries.
        """
        return {"device": self.name, "card": self.description} | software_identity(type(self))

    def measure(self, call: Callable[[], object]) -> float:
        """The seconds that the device takes for the call's work, which has run before."""
        times = []
        for _ in range(TIMED_CALLS):
            self.synchronize()
            start = time.perf_counter()
            call()
            self.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def peak_memory(self, call: Callable[[], object]) -> int:
        """Makes the call, and returns the bytes that it needed and has freed again."""
        call()
        return 0

    @cached_property
    def store(self) -> DeviceStore:
        return DeviceStore(self.identity())

    @cached_property
    def tuner(self) -> Tuner:
        """A kernel with several candidates asks `op.device.tuner` to choose."""
        return Tuner(lambda: self.store, self.measure, self.synchronize)

    def registry(self, dtype: torch.dtype, reference: bool = False) -> OpRegistry:
        kernels = () if reference else self.kernels()
        return OpRegistry(kernels, dtype, self.activation_dtype(dtype), self)


class Hooks:
    """A module named in the entry-point group `polyrail.devices` implements this."""

    @hookspec
    def polyrail_device(self) -> type[Device]:  # type: ignore[empty-body]
        """The plugin's device class."""
