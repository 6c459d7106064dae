"""One build of the C++ kernels, with the threads that run its calls."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from polyrail.devices.cpu.memory import Arena, BufferPool
from polyrail.errors import DeviceError
from polyrail.ops import Op

BUILD_VARIABLE = "POLYRAIL_CPU_BUILD"


def are_kernels_installed() -> bool:
    return find_spec(f"{__package__}._builds") is not None


def runnable_builds() -> list[str]:
    """The installed builds that this CPU can run, best first."""
    if not are_kernels_installed():
        return []
    builds = import_module(f"{__package__}._builds").runnable_builds()
    return [build for build in builds if find_spec(f"{__package__}._{build}")]


def chosen_build() -> str | None:
    builds = runnable_builds()
    wanted = os.environ.get(BUILD_VARIABLE)
    if wanted and wanted not in builds:
        raise DeviceError(f"{BUILD_VARIABLE} is {wanted!r}, but this host can use only {builds}")
    return wanted or next(iter(builds), None)


class Native:
    """Runs kernel calls. It is also the device's `Recorder`, which chains calls for replay."""

    granularity = 1  # recording is cheaper than computing padding
    ragged = True  # calls read all lengths from tensors as they run
    records_torch_calls = False

    def __init__(self, build: str, threads: int) -> None:
        self.build, self.threads = build, threads
        self.calls: Any = import_module(f"{__package__}._{build}")
        self.weights = Arena()
        try:
            self._team = self.calls.Team(threads)
        except RuntimeError as error:
            raise DeviceError(f"Cannot start {threads} threads ({error}). Ask for fewer.") from None
        self._recorded: list[Any] | None = None
        self._eager_outputs, self._recorded_outputs = BufferPool(), BufferPool()

    def output(self, *shape: int) -> Tensor:
        pool = self._eager_outputs if self._recorded is None else self._recorded_outputs
        return pool.empty(*shape)

    def call(self, name: str, *arguments: Any) -> None:
        # Export the tensors here, because the native module would call the far slower `__dlpack__`.
        given = [to_dlpack(one) if isinstance(one, Tensor) else one for one in arguments]
        call = getattr(self.calls, name)(*given)
        if self._recorded is None:
            self._team.run(call)
        else:
            self._recorded.append(call)

    def accepts(self, op: Op) -> bool:
        return op.provider == self.build

    def begin(self) -> None:
        self._recorded = []

    def end(self) -> Callable[[], None]:
        recorded, self._recorded = self._recorded, None
        return partial(self._team.run, self.calls.chain(recorded))
