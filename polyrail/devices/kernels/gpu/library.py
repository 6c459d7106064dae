"""The compiled kernels' C interface, which `csrc/library.cu` defines."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from polyrail.devices.kernels.gpu.cache import compiled
from polyrail.devices.kernels.gpu.toolchain import Compiler, Target
from polyrail.errors import DeviceError, first_line


class Matrix(ctypes.Structure):
    """As in `csrc/matrix.h`. With no fields given, it stands for an absent argument."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("stride", ctypes.c_int64),
        ("rows", ctypes.c_int),
        ("columns", ctypes.c_int),
    )


Argument = Matrix | int | ctypes.c_float


class Library:
    """The loaded library. Each function returns the runtime's error message, or null."""

    def __init__(self, path: Path) -> None:
        try:
            self._functions = ctypes.CDLL(str(path))
        except OSError as error:
            raise DeviceError(
                f"the compiled kernels do not load ({first_line(error)}); "
                f"delete {path} to have them compiled again"
            ) from error
        if failure := self._call("check"):
            raise DeviceError(
                f"the compiled kernels do not run on this card ({failure}); "
                "install a toolkit that is no newer than the driver"
            )

    def launch(self, kernel: str, stream: int, *arguments: Argument) -> None:
        passed = (ctypes.byref(one) if isinstance(one, Matrix) else one for one in arguments)
        if failure := self._call(kernel, ctypes.c_void_p(stream), *passed):
            raise DeviceError(
                f"The {kernel} kernel did not launch ({failure}). `--ops reference` avoids it."
            )

    def _call(self, name: str, *arguments: object) -> str | None:
        function = getattr(self._functions, f"polyrail_{name}")
        function.restype = ctypes.c_char_p
        failure: bytes | None = function(*arguments)
        return None if failure is None else failure.decode()


@cache
def load(target: Target, dtype: torch.dtype) -> Library | str:
    """Returns the library, or the reason why it cannot load. A process tries only once."""
    try:
        return Library(compiled(Compiler(target), dtype))
    except DeviceError as error:
        return str(error)
