"""What the ops that Triton serves have in common."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from polyrail.devices.kernels.triton.backend import interpreted, programs, unavailable
from polyrail.errors import DeviceError
from polyrail.ops import Op

T = TypeVar("T")

INT32_LIMIT = 2**31
"""How many values a 32-bit offset can address."""
# `tl.dot` takes no smaller side
SMALLEST_TILE = 16


class Kernel(Op):
    capturable = True
    wide_indices: ClassVar[bool] = True

    @property
    def provider(self) -> str:
        return "triton"

    def unsupported(self) -> str | None:
        if reason := unavailable(self.device and self.device.torch_device):
            return reason
        if interpreted() and torch.bfloat16 in (self.dtype, self.activation_dtype):
            return "Triton's interpreter computes bfloat16 wrongly"
        return None

    @property
    def compute_capability(self) -> int:
        """As in 90 for Hopper. It is 0 on any card but NVIDIA's, whose PTX no other can run."""
        return getattr(self.device, "compute_capability", 0)

    def run_fastest(
        self, subject: str, candidates: Mapping[str, T], run: Callable[[T], Tensor]
    ) -> Tensor:
        """Runs the candidate that the device's tuner chooses, or without a device the first."""
        if self.device is None:
            return run(next(iter(candidates.values())))
        return run(self.device.tuner.choose(subject, candidates, run))

    def launch(self, name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if not self.wide_indices and any(map(_exceeds_int32, arguments)):
            raise DeviceError(
                f"A step's {self.name} is too large for this device's 32-bit indices. "
                "Lower max_batch_tokens."
            )
        module = programs()
        index = module.index_type(self.wide_indices)
        getattr(module, name)[grid](*arguments, index=index, **constants)


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(size: int) -> int:
    """Rounds up to a power of two, as Triton requires for the sides of a tile."""
    return 1 << (size - 1).bit_length()


def _exceeds_int32(argument: object) -> bool:
    if not isinstance(argument, Tensor):
        return False
    axes = zip(argument.shape, argument.stride(), strict=True)
    return sum((size - 1) * stride for size, stride in axes) >= INT32_LIMIT
