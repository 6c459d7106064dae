"""What NVRTC, nvcc and hipcc have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch

SOURCES = Path(__file__).with_name("csrc")
ELEMENTS = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}


@dataclass(frozen=True)
class Target:
    toolchain: Literal["cuda", "hip"]
    arch: str
    """As in "sm_90" or "gfx90a"."""
    lanes: int
    """The threads in a warp or wavefront: 32 or 64."""


class Outcome(NamedTuple):
    succeeded: bool
    log: str


class Compiler(ABC):
    """Compiles the kernels to a module for the driver. Making one raises if it is not installed."""

    target: Target
    name: str
    version: str
    cure: str
    """What a user can do when it fails."""

    def flags(self, dtype: torch.dtype) -> list[str]:
        """Each module is built for one dtype, so that only the kernels in use are compiled."""
        facts = [f"-DPOLYRAIL_LANES={self.target.lanes}", f"-DPOLYRAIL_ELEMENT={ELEMENTS[dtype]}"]
        return ["-std=c++17", *facts]

    def identity(self, dtype: torch.dtype) -> list[str]:
        """Everything but the sources that affects the module. It is the cache's key."""
        return [self.name, self.version, *self.flags(dtype)]

    @abstractmethod
    def compile(self, dtype: torch.dtype, output: Path) -> Outcome:
        """Writes the module to `output`, and may write other files beside it."""
