"""Kernels in CUDA C++, which also compile as HIP. They serve NVIDIA, AMD and Hygon cards."""

from polyrail.devices.kernels.gpu.attention import Attention
from polyrail.devices.kernels.gpu.compiler import Target
from polyrail.devices.kernels.gpu.library import identity
from polyrail.devices.kernels.gpu.quantized import QuantizedLinear
from polyrail.devices.kernels.gpu.rowwise import Activation, Norm, Rope, Sample
from polyrail.ops import Op

__all__ = ["Target", "identity", "kernels"]


def kernels(target: Target) -> list[type[Op]]:
    """The ops for one kind of card. Nothing is compiled until one of them is bound."""
    served = Norm, Activation, Rope, Attention, QuantizedLinear, Sample
    return [type(kernel.__name__, (kernel,), {"target": target}) for kernel in served]
