"""The kernels of one dtype, compiled by the first compiler that can and loaded on one card."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from polyrail.devices.kernels.gpu.cache import compiled
from polyrail.devices.kernels.gpu.compiler import Compiler, Target
from polyrail.devices.kernels.gpu.driver import DRIVERS, Driver
from polyrail.devices.kernels.gpu.entry_points import ENTRY_POINTS
from polyrail.devices.kernels.gpu.nvrtc import Nvrtc
from polyrail.devices.kernels.gpu.toolchain import ToolkitCompiler
from polyrail.errors import DeviceError

COMPILERS: dict[str, list[Callable[[Target], Compiler]]] = {
    "cuda": [Nvrtc, ToolkitCompiler],
    "hip": [ToolkitCompiler],
}


class Library:
    def __init__(self, driver: Driver, path: Path) -> None:
        self._driver = driver
        try:
            functions = driver.load(path, [entry.symbol for entry in ENTRY_POINTS.values()])
        except DeviceError as error:
            raise DeviceError(
                f"the compiled kernels do not load ({error}); install a toolkit that is no newer "
                f"than the driver and torch, or delete {path} if it is damaged"
            ) from error
        self._kernels = {
            kernel: (function, entry.threads, entry.layout.pack)
            for (kernel, entry), function in zip(ENTRY_POINTS.items(), functions, strict=True)
        }

    def launch(self, kernel: str, grid: tuple[int, int], *fields: float) -> None:
        """`kernel` is a key of `ENTRY_POINTS`, and `fields` are those of its struct, flattened."""
        if 0 in grid:  # the driver would report an empty grid as an error
            return
        function, threads, pack = self._kernels[kernel]
        try:
            self._driver.launch(function, grid, threads, pack(*fields))
        except DeviceError as error:
            raise DeviceError(
                f"The kernel {kernel} did not launch ({error}). `--ops reference` avoids it."
            ) from error


@cache
def load(target: Target, dtype: torch.dtype, card: int) -> Library | str:
    """Returns the library, or the reasons why it cannot load. A process tries only once."""
    try:
        driver = DRIVERS[target.toolchain](card)
    except DeviceError as error:
        return f"the driver does not load ({error})"
    reasons = []
    for compiler in COMPILERS[target.toolchain]:
        try:
            return Library(driver, compiled(compiler(target), dtype))
        except DeviceError as error:
            reasons.append(str(error))
    return "; ".join(dict.fromkeys(reasons))


def identity(target: Target, card: int) -> dict[str, str]:
    """What a plugin adds to `Device.identity`. A driver or compiler that is missing is left out."""
    facts = {"architecture": target.arch}
    with suppress(DeviceError):
        facts["driver"] = DRIVERS[target.toolchain](card).version()
    for make_compiler in COMPILERS[target.toolchain]:
        with suppress(DeviceError):
            compiler = make_compiler(target)
            return facts | {"compiler": " ".join([compiler.name, *compiler.version.split()])}
    return facts
