"""The layout of quantised weights that the Triton, CUDA and HIP kernels share.

It is the layout of `Quantization.compact`, with each row padded to a multiple of `RUN` codes and
read as 32-bit words. A word holds neighbouring codes, starting at its low bits. A run never spans
two quantisation groups.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops import Packed, Quantization, QuantizedWeight

RUN = 32
"""The number of codes in a run."""


class PackedWeight(NamedTuple):
    """As `QuantizedWeight`, but `codes` is int32 [rows, words]."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    @classmethod
    def of(cls, packed: Packed, quantization: Quantization) -> "PackedWeight":
        zeros = None if quantization.symmetric else packed[2]
        return cls(packed[0], packed[1], zeros, packed[-1] if quantization.reordered else None)

    def ordered(self, x: Tensor) -> Tensor:
        """Permutes the columns of `x` to match the columns of the codes."""
        return x if self.order is None else x.index_select(1, self.order)


def in_whole_runs(inputs: int) -> int:
    return inputs + -inputs % RUN


def words_in_row(quantization: Quantization, inputs: int) -> int:
    return in_whole_runs(inputs) * quantization.bits // 32


def pack(weight: QuantizedWeight, quantization: Quantization, dtype: torch.dtype) -> Packed:
    if short := -weight.codes.shape[1] % RUN:
        weight = weight._replace(codes=functional.pad(weight.codes, (0, short)))
    # The card may not support bfloat16.
    if weight.scales.dtype == torch.bfloat16 != dtype:
        weight = weight._replace(scales=weight.scales.float())
    codes, *others = (part.contiguous() for part in quantization.compact(weight))
    return codes.view(torch.int32), *others


def as_compact(packed: Packed, quantization: Quantization, inputs: int) -> Packed:
    """Views the same memory in the layout that the references take."""
    return packed[0].view(torch.uint8)[:, : -(-inputs * quantization.bits // 8)], *packed[1:]
