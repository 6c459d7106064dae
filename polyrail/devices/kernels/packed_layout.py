"""The layout of quantised weights that the Triton, CUDA and HIP kernels share.

Each row of codes is padded to whole runs of `RUN`, and a run never spans two quantisation groups.
The row is stored in pieces of four 32-bit words, which hold 32 codes of 4 bits or 16 of 8 bits.

Within a piece, the codes are in the order that tensor cores take them. Four threads share a row of
a matmul's operand, and take turns at its pairs of neighbouring columns. So word `w` holds the pairs
`w`, `w + 4` and so on. The first codes of its pairs fill its low half, from the low bits up, and
the second codes fill its high half. One shift and one mask then unpack a whole pair.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops import Packed, Quantization, QuantizedWeight
from polyrail.ops.quantized import ROWS_AT_ONCE

RUN = 32
"""The number of codes in a run."""
WORDS_IN_PIECE = 4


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
    codes, scales, zeros, order = weight
    if short := -codes.shape[1] % RUN:
        codes = functional.pad(codes, (0, short))
    pairs = codes.unflatten(1, (-1, 16 // quantization.bits, WORDS_IN_PIECE, 2))
    # The card may not support bfloat16.
    if scales.dtype == torch.bfloat16 != dtype:
        scales = scales.float()
    arranged = QuantizedWeight(pairs.permute(0, 1, 3, 4, 2).flatten(1), scales, zeros, order)
    codes, *others = (part.contiguous() for part in quantization.compact(arranged))
    return codes.view(torch.int32), *others


def as_compact(packed: Packed, quantization: Quantization, inputs: int) -> Packed:
    """Copies a weight into the layout that the references take."""
    words, *others = packed

    def in_order(some_rows: Tensor) -> Tensor:
        codes = some_rows.view(torch.uint8)
        if quantization.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        halves = codes.unflatten(1, (-1, WORDS_IN_PIECE, 2, 16 // quantization.bits))
        codes = halves.permute(0, 1, 4, 2, 3).flatten(1)[:, :inputs]
        return quantization.compact(QuantizedWeight(codes, others[0]))[0]

    return torch.cat([in_order(rows) for rows in words.split(ROWS_AT_ONCE)]), *others
