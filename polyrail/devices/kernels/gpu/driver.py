"""Loads modules and launches their kernels, through CUDA's driver API or HIP's copy of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from os import fsencode
from pathlib import Path
from typing import Any, ClassVar

import torch

from polyrail.devices.kernels.gpu.c_functions import Prototype, bind
from polyrail.errors import DeviceError, first_line

HANDLE = POINTER(c_void_p)
LOAD_MODULE = [HANDLE, c_char_p]
GET_FUNCTION = [HANDLE, c_void_p, c_char_p]
# The function, the grid, the block, dynamic shared memory, the stream, the arguments and options.
LAUNCH = [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), HANDLE]


class Driver(ABC):
    """The driver for one card. Every method raises a `DeviceError` with the driver's message."""

    library: ClassVar[str]
    prototypes: ClassVar[dict[str, Prototype]]
    context_type: ClassVar[type[c_void_p] | type[c_int]]
    """The type of the value that says which card a thread is using."""
    kernel_module: ClassVar[str]
    """The name of the driver's part in Linux."""

    def __init__(self, card: int) -> None:
        try:
            self._api = bind(self.library, self.prototypes)
        except OSError as error:
            raise DeviceError(first_line(error)) from error
        self._card = card
        self._context = self._context_of(card)

    def version(self) -> str:
        """The version of the driver's API, then that of its kernel module if Linux reports one."""
        self._check(self._api.version(number := c_int()))
        try:
            release = Path("/sys/module", self.kernel_module, "version").read_text().strip()
        except OSError:
            return str(number.value)
        return f"{number.value} ({self.kernel_module} {release})"

    def load(self, path: Path, symbols: list[str]) -> list[c_void_p]:
        """Returns the module's functions. They stay loaded, since a graph may hold them."""
        self._on_card(self._api.load_module, module := c_void_p(), fsencode(path))
        functions = [c_void_p() for _ in symbols]
        for function, symbol in zip(functions, symbols, strict=True):
            self._on_card(self._api.get_function, function, module, symbol.encode())
        return functions

    def launch(
        self, function: c_void_p, grid: tuple[int, int], threads: int, argument: bytes
    ) -> None:
        """Queues a kernel on torch's current stream. A capture records it, with its argument."""
        # Triton asks this way too. `torch.cuda.current_stream` builds an object on every call.
        stream = torch._C._cuda_getCurrentRawStream(self._card)
        self._on_card(
            self._api.launch, function, *grid, 1, threads, 1, 1, 0, stream, c_char_p(argument), None
        )

    def _on_card(self, function: Callable[..., int], *arguments: Any) -> None:
        """Calls the driver with this card current, and leaves the thread's own choice as it was.

        The thread may be on another card. Under CUDA it may also be on none, because torch makes a
        context current only when it needs one itself.
        """
        self._check(self._api.get_context(current := self.context_type()))
        if current.value == self._context:
            self._check(function(*arguments))
            return
        self._check(self._api.set_context(self._context))
        try:
            self._check(function(*arguments))
        finally:
            self._api.set_context(current)

    def _check(self, status: int) -> None:
        if status:
            message = self._take_error(status)
            raise DeviceError(message.decode() if message else f"error {status}")

    @abstractmethod
    def _context_of(self, card: int) -> int | None: ...

    @abstractmethod
    def _take_error(self, status: int) -> bytes | None:
        """Returns the error's message, and leaves no trace of it for torch to find."""


class CudaDriver(Driver):
    library = "libcuda.so.1"
    prototypes: ClassVar = {
        "init": Prototype("cuInit", [c_uint]),
        "version": Prototype("cuDriverGetVersion", [POINTER(c_int)]),
        "get_device": Prototype("cuDeviceGet", [POINTER(c_int), c_int]),
        "retain_context": Prototype("cuDevicePrimaryCtxRetain", [HANDLE, c_int]),
        "get_context": Prototype("cuCtxGetCurrent", [HANDLE]),
        "set_context": Prototype("cuCtxSetCurrent", [c_void_p]),
        "load_module": Prototype("cuModuleLoad", LOAD_MODULE),
        "get_function": Prototype("cuModuleGetFunction", GET_FUNCTION),
        "launch": Prototype("cuLaunchKernel", LAUNCH),
        "describe": Prototype("cuGetErrorString", [c_int, POINTER(c_char_p)]),
    }
    context_type = c_void_p
    kernel_module = "nvidia"

    def _context_of(self, card: int) -> int | None:
        """The card's primary context, which is the one that torch's memory and streams are in."""
        self._check(self._api.init(0))
        self._check(self._api.get_device(device := c_int(), card))
        self._check(self._api.retain_context(context := c_void_p(), device))
        return context.value

    def _take_error(self, status: int) -> bytes | None:
        self._api.describe(status, message := c_char_p())
        return message.value


class HipDriver(Driver):
    # A stream belongs to the HIP runtime that made it, and a machine may have several. Symbols that
    # are looked up through this library of torch's come from the runtime that torch links to.
    library = str(Path(torch.__file__).with_name("lib") / "libc10_hip.so")
    prototypes: ClassVar = {
        "version": Prototype("hipDriverGetVersion", [POINTER(c_int)]),
        "get_context": Prototype("hipGetDevice", [POINTER(c_int)]),
        "set_context": Prototype("hipSetDevice", [c_int]),
        "load_module": Prototype("hipModuleLoad", LOAD_MODULE),
        "get_function": Prototype("hipModuleGetFunction", GET_FUNCTION),
        "launch": Prototype("hipModuleLaunchKernel", LAUNCH),
        "describe": Prototype("hipGetErrorString", [c_int], c_char_p),
        "clear_error": Prototype("hipGetLastError", []),
    }
    context_type = c_int
    kernel_module = "amdgpu"

    def _context_of(self, card: int) -> int:
        return card

    def _take_error(self, status: int) -> bytes | None:
        self._api.clear_error()  # or torch would blame its own next kernel
        message: bytes | None = self._api.describe(status)
        return message


DRIVERS: dict[str, type[Driver]] = {"cuda": CudaDriver, "hip": HipDriver}
