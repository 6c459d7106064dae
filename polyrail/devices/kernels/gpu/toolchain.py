"""Finds the user's nvcc or hipcc, and knows how to call it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from polyrail.devices.kernels.gpu import entry_points
from polyrail.devices.kernels.gpu.compiler import SOURCES, Compiler, Outcome, Target
from polyrail.errors import DeviceError, first_line


@dataclass(frozen=True)
class Toolchain:
    program: str
    product: str
    home_variables: tuple[str, ...]
    usual_homes: tuple[str, ...]
    flag_variables: tuple[str, ...]
    """The environment variables from which the compiler itself takes more flags."""
    flags: str
    """These ask for the device's code alone."""


TOOLCHAINS = {
    "cuda": Toolchain(
        program="nvcc",
        product="the CUDA toolkit",
        home_variables=("CUDA_HOME", "CUDA_PATH"),
        usual_homes=("/usr/local/cuda",),
        flag_variables=("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
        flags="--cubin -arch={arch}",
    ),
    "hip": Toolchain(
        program="hipcc",
        product="ROCm's HIP SDK (on a DCU, DTK)",
        home_variables=("ROCM_PATH", "ROCM_HOME"),
        usual_homes=("/opt/rocm", "/opt/dtk"),
        flag_variables=("HIPCC_COMPILE_FLAGS_APPEND", "HIPCC_LINK_FLAGS_APPEND"),
        flags="--genco --offload-arch={arch} -O3",
    ),
}


class ToolkitCompiler(Compiler):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.toolchain = TOOLCHAINS[target.toolchain]
        self.name = _find(self.toolchain)
        self.version = self._run(["--version"]).stdout
        self.cure = (
            f"install a C++ compiler and a version of {self.toolchain.product} "
            f"that has {target.arch}"
        )

    def flags(self, dtype: torch.dtype) -> list[str]:
        return [*super().flags(dtype), *self.toolchain.flags.format(arch=self.target.arch).split()]

    def identity(self, dtype: torch.dtype) -> list[str]:
        inherited = [os.environ.get(name, "") for name in self.toolchain.flag_variables]
        return [*super().identity(dtype), *inherited]

    def compile(self, dtype: torch.dtype, output: Path) -> Outcome:
        source = output.with_suffix(".cu")
        source.write_text(entry_points.source())
        done = self._run([*self.flags(dtype), f"-I{SOURCES}", str(source), "-o", str(output)])
        log = done.stderr + done.stdout
        return Outcome(done.returncode == 0, log if log.strip() else f"status {done.returncode}")

    def _run(self, arguments: list[str]) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.name, *arguments],
                env=os.environ | {"HIP_PLATFORM": "amd"},  # otherwise hipcc may call nvcc
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise DeviceError(
                f"{self.name} does not run ({first_line(error)}); install {self.toolchain.product}"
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
