"""Compiles with NVRTC, the compiler library that comes with torch's CUDA wheels."""

import ctypes
import os
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from polyrail.devices.kernels.gpu import entry_points
from polyrail.devices.kernels.gpu.c_functions import Prototype, bind
from polyrail.devices.kernels.gpu.compiler import SOURCES, Compiler, Outcome, Target
from polyrail.errors import DeviceError, first_line

STRINGS = POINTER(c_char_p)
PROTOTYPES = {
    "version": Prototype("nvrtcVersion", [POINTER(c_int), POINTER(c_int)]),
    "count_archs": Prototype("nvrtcGetNumSupportedArchs", [POINTER(c_int)]),
    "list_archs": Prototype("nvrtcGetSupportedArchs", [POINTER(c_int)]),
    "create": Prototype(
        "nvrtcCreateProgram", [POINTER(c_void_p), c_char_p, c_char_p, c_int, STRINGS, STRINGS]
    ),
    "compile": Prototype("nvrtcCompileProgram", [c_void_p, c_int, STRINGS]),
    "log_size": Prototype("nvrtcGetProgramLogSize", [c_void_p, POINTER(c_size_t)]),
    "log": Prototype("nvrtcGetProgramLog", [c_void_p, c_char_p]),
    "cubin_size": Prototype("nvrtcGetCUBINSize", [c_void_p, POINTER(c_size_t)]),
    "cubin": Prototype("nvrtcGetCUBIN", [c_void_p, c_char_p]),
    "destroy": Prototype("nvrtcDestroyProgram", [POINTER(c_void_p)]),
    "describe": Prototype("nvrtcGetErrorString", [c_int], c_char_p),
}


class Nvrtc(Compiler):
    """Only torch's own major version serves, since the driver is known to run its code."""

    name = "NVRTC"

    def __init__(self, target: Target) -> None:
        self.target = target
        self.cure = f"install a CUDA build of torch that has {target.arch}"
        if not torch.version.cuda:
            raise DeviceError(f"NVRTC was not found; {self.cure}")
        major = int(torch.version.cuda.partition(".")[0])
        try:
            self._api = bind(_find(major), PROTOTYPES)
        except OSError as error:
            suffix = f"-cu{major}" if major < 13 else f"=={major}.*"
            raise DeviceError(
                f"NVRTC does not load ({first_line(error)}); install nvidia-cuda-nvrtc{suffix}"
            ) from error
        numbers = c_int(), c_int()
        self._check(self._api.version(*numbers))
        self.version = ".".join(str(number.value) for number in numbers)
        self.arch = self._nearest_arch()

    def flags(self, dtype: torch.dtype) -> list[str]:
        return [*super().flags(dtype), f"--gpu-architecture={self.arch}"]

    def compile(self, dtype: torch.dtype, output: Path) -> Outcome:
        api, program, source = self._api, c_void_p(), entry_points.source().encode()
        flags = [os.fsencode(flag) for flag in (*self.flags(dtype), f"--include-path={SOURCES}")]
        self._check(api.create(program, source, b"kernels.cu", 0, None, None))
        try:
            status = api.compile(program, len(flags), (c_char_p * len(flags))(*flags))
            log = self._read(api.log_size, api.log, program).rstrip(b"\0").decode(errors="replace")
            if status:
                return Outcome(False, f"{log}\n{api.describe(status).decode()}")
            output.write_bytes(self._read(api.cubin_size, api.cubin, program))
            return Outcome(True, log)
        finally:
            api.destroy(program)

    def _nearest_arch(self) -> str:
        """A card also runs the code of an earlier minor version, so it may be newer than NVRTC."""
        self._check(self._api.count_archs(count := c_int()))
        self._check(self._api.list_archs(known := (c_int * count.value)()))
        wanted = int(self.target.arch.removeprefix("sm_"))
        if usable := [arch for arch in known if arch // 10 == wanted // 10 and arch <= wanted]:
            return f"sm_{max(usable)}"
        raise DeviceError(f"NVRTC {self.version} has no {self.target.arch}; {self.cure}")

    def _read(self, get_size: Any, get: Any, program: c_void_p) -> bytes:
        self._check(get_size(program, size := c_size_t()))
        self._check(get(program, buffer := ctypes.create_string_buffer(size.value)))
        return buffer.raw

    def _check(self, status: int) -> None:
        if status:
            raise DeviceError(f"NVRTC failed ({self._api.describe(status).decode()}); {self.cure}")


def _find(major: int) -> str:
    """Returns the library's path in a wheel, or else its name, for the system's loader to find."""
    name = f"libnvrtc.so.{major}"
    # The wheels of CUDA 13 share one folder, those of CUDA 12 have one each, and some builds of
    # torch hold the library themselves.
    folders = f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib", "torch/lib"
    for path in (Path(root, folder, name) for root in sys.path for folder in folders):
        if os.path.exists(path):  # noqa: PTH110 (Path's raises if a folder cannot be read)
            # NVRTC opens this companion by its bare name, which only works once it is loaded.
            for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins))
            return str(path)
    return name
