"""Portable Triton kernels: the tier between a vendor's own kernels and the references.

Importing this package does not import triton: `unavailable` does, as does binding an op.
"""

from polyrail.devices.kernels.triton.attention import Attention
from polyrail.devices.kernels.triton.backend import unavailable
from polyrail.devices.kernels.triton.experts import Experts, QuantizedExperts, Router
from polyrail.devices.kernels.triton.latent import LatentProjection
from polyrail.devices.kernels.triton.lora import SegmentedLora
from polyrail.devices.kernels.triton.quantized import QuantizedLinear
from polyrail.devices.kernels.triton.recurrent import CausalConv, GatedDeltaRule, SelectiveScan
from polyrail.devices.kernels.triton.rowwise import (
    Activation,
    Concat,
    Gate,
    GroupedNorm,
    Norm,
    Rope,
)
from polyrail.devices.kernels.triton.sampling import Sample
from polyrail.ops import Op

__all__ = ["Attention", "QuantizedLinear", "Sample", "kernels", "unavailable"]


def kernels(*, wide_indices: bool = True) -> list[type[Op]]:
    """Returns the Triton ops. `wide_indices=False` is for compilers that reject 64-bit integers."""
    wide: list[type[Op]] = [Attention, Experts, Norm, Rope, Activation]
    wide += [QuantizedLinear, QuantizedExperts, Sample, Router, LatentProjection, SegmentedLora]
    wide += [GroupedNorm, Gate, Concat, CausalConv, GatedDeltaRule, SelectiveScan]
    if wide_indices:
        return wide
    return [type(kernel.__name__, (kernel,), {"wide_indices": False}) for kernel in wide]
