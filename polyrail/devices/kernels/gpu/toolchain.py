"""Finds the user's nvcc or hipcc, and knows how to call it."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from polyrail.errors import DeviceError, first_line

SOURCES = Path(__file__).with_name("csrc")
ELEMENTS = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}


@dataclass(frozen=True)
class Target:
    toolchain: Literal["cuda", "hip"]
    arch: str
    """As in "sm_90" or "gfx90a"."""
    lanes: int
    """The threads in a warp or wavefront: 32 or 64."""


@dataclass(frozen=True)
class Toolchain:
    program: str
    product: str
    home_variables: tuple[str, ...]
    usual_homes: tuple[str, ...]
    flag_variables: tuple[str, ...]
    """The environment variables from which the compiler itself takes more flags."""
    flags: str


TOOLCHAINS = {
    # A statically linked runtime cannot clash with torch's, because contexts and streams belong to
    # the driver.
    "cuda": Toolchain(
        program="nvcc",
        product="the CUDA toolkit",
        home_variables=("CUDA_HOME", "CUDA_PATH"),
        usual_homes=("/usr/local/cuda",),
        flag_variables=("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
        flags="-arch={arch} --cudart=static -Xcompiler=-fPIC,-fvisibility=hidden",
    ),
    "hip": Toolchain(
        program="hipcc",
        product="ROCm's HIP SDK (on a DCU, DTK)",
        home_variables=("ROCM_PATH", "ROCM_HOME"),
        usual_homes=("/opt/rocm", "/opt/dtk"),
        flag_variables=("HIPCC_COMPILE_FLAGS_APPEND", "HIPCC_LINK_FLAGS_APPEND"),
        flags="--offload-arch={arch} -fPIC -fvisibility=hidden",
    ),
}


class Compiler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.toolchain = TOOLCHAINS[target.toolchain]
        self.path = _find(self.toolchain)
        self.version = self.run(["--version"]).stdout
        if target.toolchain == "hip":
            _require_torchs_hip(self.version)

    def flags(self, dtype: torch.dtype) -> list[str]:
        """Each library is built for one dtype, so that only the kernels in use are compiled."""
        own = self.toolchain.flags.format(arch=self.target.arch).split()
        facts = [f"-DPOLYRAIL_LANES={self.target.lanes}", f"-DPOLYRAIL_ELEMENT={ELEMENTS[dtype]}"]
        return ["-std=c++17", "-O3", "-shared", *own, *facts]

    def identity(self, dtype: torch.dtype) -> list[str]:
        """Everything but the sources that affects the compiled library. It is the cache's key."""
        inherited = [os.environ.get(name, "") for name in self.toolchain.flag_variables]
        return [self.path, self.version, *self.flags(dtype), *inherited]

    def compile(self, dtype: torch.dtype, output: Path) -> subprocess.CompletedProcess[str]:
        return self.run([*self.flags(dtype), str(SOURCES / "library.cu"), "-o", str(output)])

    def run(self, arguments: list[str]) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.path, *arguments],
                env=os.environ | {"HIP_PLATFORM": "amd"},  # otherwise hipcc may call nvcc
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise DeviceError(
                f"{self.path} does not run ({first_line(error)}); install {self.toolchain.product}"
            ) from error


def _find(toolchain: Toolchain) -> str:
    named = [os.environ.get(name) for name in toolchain.home_variables]
    folders = [f"{home}/bin" for home in named if home]
    folders += os.get_exec_path()
    folders += [f"{home}/bin" for home in toolchain.usual_homes]
    if path := shutil.which(toolchain.program, path=os.pathsep.join(folders)):
        return path
    raise DeviceError(
        f"{toolchain.program} was not found; install {toolchain.product}, "
        f"or set {toolchain.home_variables[0]} to its folder"
    )


def _require_torchs_hip(version: str) -> None:
    """A HIP stream belongs to the runtime that made it, so the kernels must link to torch's."""
    found = re.search(r"HIP version: (\d+)", version)
    wanted = (torch.version.hip or "").partition(".")[0]
    if found and wanted and found[1] != wanted:
        raise DeviceError(
            f"hipcc is of HIP {found[1]} and torch of HIP {wanted}; "
            f"install version {wanted} of the HIP SDK, and set ROCM_PATH to its folder"
        )
