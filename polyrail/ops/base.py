"""What all ops have in common."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def extension(default: T) -> T:
    """Declares a field that older kernels may not know about.

    If an op sets it to anything but `default`, only a kernel that lists the field in its
    `extensions` is bound.
    """
    return field(default=default, metadata={"extension": True})


@dataclass(frozen=True, kw_only=True)
class Op:
    """An operation, together with everything about it that is known at load time.

    A direct subclass is a contract: its fields are the static settings, and its methods are the
    torch reference. A device's kernel subclasses the contract and overrides the methods.

    Ops return new tensors and do not change their arguments, except for caches. Indices are int32.
    An activation's rows may be strided, but each row is contiguous.
    """

    name: ClassVar[str]
    capturable: ClassVar[bool] = True
    """Whether a call can be captured in a graph, such as a CUDA graph.

    It can if it only queues device work, and queues the same work for all inputs of one shape.
    """
    wants_kernel: ClassVar[bool] = True
    """Whether to warn when a device has no kernel for this op."""
    extensions: ClassVar[tuple[str, ...]] = ()
    """The contract's `extension` fields that a kernel implements."""

    dtype: torch.dtype = torch.float32
    """The type of weights and of the KV cache."""
    activation_dtype: torch.dtype = torch.float32
    """The type of the values that flow between ops."""
    device: Any = field(default=None, compare=False, repr=False)
    """The `Device` that this op was bound for."""

    @property
    def provider(self) -> str:
        """The name under which this implementation is listed."""
        return "reference"

    def unsupported(self) -> str | None:
        """Returns why this implementation cannot run with these settings, or None if it can."""
        return None

    def pack(self, name: str, parameter: Tensor) -> Tensor:
        """Converts the parameter `name` to the layout that calls expect. Training never packs."""
        return parameter


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
