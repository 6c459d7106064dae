"""What the ops that the compiled kernels serve have in common.

Each op checks its tensors, allocates the outputs, chooses a variant and a grid, and launches.
Nothing waits for the card, so all of it can be captured in a graph.
"""

import logging
from collections.abc import Callable
from dataclasses import fields
from functools import cache, cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.gpu.compiler import ELEMENTS, Target
from polyrail.devices.kernels.gpu.entry_points import ABSENT, VECTOR_BYTES, Matrix
from polyrail.devices.kernels.gpu.library import Library, load

logger = logging.getLogger(__name__)


class Kernel(ops.Op):
    target: ClassVar[Target]
    capturable = True

    @property
    def provider(self) -> str:
        return self.target.toolchain

    def unsupported(self) -> str | None:
        if self.dtype not in ELEMENTS or self.activation_dtype != self.dtype:
            return "weights and activations must both be float16, bfloat16 or float32"
        return self._library if isinstance(self._library, str) else None

    def launch(self, kernel: str, grid: tuple[int, int], *fields: float) -> None:
        assert isinstance(self._library, Library), self._library
        self._library.launch(kernel, grid, *fields)

    def output(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device.torch_device)

    def matrix(
        self, tensor: Tensor | None, *shape: int, dtype: torch.dtype | None = None
    ) -> Matrix:
        """Checks the tensor's shape, dtype and strides, and describes it for a kernel."""
        if tensor is None:
            return ABSENT
        self.require(tensor, shape, dtype or self.dtype)
        strides = tensor.stride()
        if strides[-1] != 1 and shape[-1] > 1:
            raise ValueError(f"{self.name} needs contiguous rows, not strides {strides}.")
        if len(shape) == 1:
            return Matrix(tensor.data_ptr(), 0, 1, shape[0])
        return Matrix(tensor.data_ptr(), strides[0], *shape)

    def require(self, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        wanted = shape, dtype, self.device.torch_device
        if (tensor.shape, tensor.dtype, tensor.device) != wanted:
            found = tuple(tensor.shape), tensor.dtype, tensor.device
            raise ValueError(f"{self.name} needs a tensor of {wanted}, and got one of {found}.")

    def pack_width(self, *matrices: Matrix, runs: tuple[int, ...] = ()) -> int:
        """The elements that a kernel can load at once: a vector of them, or else one.

        Vectors need aligned rows of whole vectors. Each of `runs`, such as the size of a head, must
        be whole vectors too.
        """
        vector = VECTOR_BYTES // self.dtype.itemsize
        for data, stride, _, columns in matrices:
            if data % VECTOR_BYTES or stride % vector or columns % vector:
                return 1
        return 1 if any(run % vector for run in runs) else vector

    @property
    def triton_uses_tensor_cores(self) -> bool:
        """It uses none for exact float32 matmuls, or on cards without bfloat16."""
        return self.dtype != torch.float32 and torch.bfloat16 in self.device.dtypes

    def fallback_for(self, contract: type[Any], job: str) -> tuple[str, Callable[..., Tensor]]:
        """Returns the provider and the function for a `job` that this kernel does not do.

        That is Triton's kernel if it can run, and otherwise the reference. The result is a bound
        method and not an op, because graph capture treats a nested op as part of the step.
        """
        from polyrail.devices.kernels import triton

        facts = {field.name: getattr(self, field.name) for field in fields(self)}
        portable = getattr(triton, contract.__name__)(**facts)
        if reason := triton.unavailable() or portable.unsupported():
            _warn_once(f"{job} falls back to reference (triton: {reason})")
            return "reference", contract(**facts).__call__
        return "triton", portable.__call__

    @cached_property
    def _library(self) -> Library | str:
        return load(self.target, self.dtype, self.device.torch_device.index or 0)


def width_argument(pack_width: int) -> str:
    """The template argument for a result of `Kernel.pack_width`."""
    return "1" if pack_width == 1 else "kVector"


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def next_power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
