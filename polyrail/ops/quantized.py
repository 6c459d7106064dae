"""Ops on quantised weights. Every checkpoint format is converted to `QuantizedWeight`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops.base import extension
from polyrail.ops.encodings import ENCODINGS, EncodingName
from polyrail.ops.experts import ExpertsBase
from polyrail.ops.linear import LinearBase

Packed = tuple[Tensor, ...]
"""A quantised weight in an implementation's own layout."""

ROWS_AT_ONCE = 1024
"""The reference dequantises this many rows of a weight at a time, to bound its memory."""


class QuantizedWeight(NamedTuple):
    """`weight[row, order[k]] = (codes[row, k] - zeros[row, group]) * scales[row, group]`."""

    codes: Tensor
    """uint8 [rows, inputs], one code a byte. Column `k` is in the group `k // group_size`."""
    scales: Tensor
    """[rows, groups], of `scale_dtype`. They may be negative, or 0."""
    zeros: Tensor | None = None
    """uint8 [rows, groups]: the zero points. None if symmetric, where all are the middle code."""
    order: Tensor | None = None
    """int32 [inputs]: the input that each column belongs to (act-order). None if not reordered."""


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """A quantisation scheme: all that is known about a weight before its tensors are read."""

    bits: Literal[4, 5, 6, 8]
    """Only an `encoding` has 5 or 6."""
    group_size: int
    """Either a multiple of 32, where the last group may be shorter, or the number of inputs."""
    symmetric: bool
    reordered: bool = False
    scale_dtype: torch.dtype = torch.float16
    encoding: EncodingName | None = extension(None)  # noqa: RUF009 (it returns a field)
    """Gives the codes and the scales another meaning, as `ops/encodings.py` describes.

    Such a weight is `symmetric`, in that it has no zero points, and is never reordered.
    """

    @classmethod
    def encoded(cls, name: EncodingName, group_size: int = 0) -> Self:
        """Only fp8 needs a `group_size`."""
        encoding = ENCODINGS[name]
        dtypes = {"mxfp4": torch.uint8, "fp8": torch.float32}
        return cls(
            bits=encoding.bits,
            group_size=encoding.group_size or group_size,
            symmetric=True,
            scale_dtype=dtypes.get(name, torch.float16),
            encoding=name,
        )

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_size)

    def size(self, rows: int, inputs: int) -> int:
        """The weight's size in bytes, not counting any padding that a kernel's layout adds."""
        of_a_group = self.scale_dtype.itemsize + (not self.symmetric)
        if encoding := ENCODINGS.get(self.encoding or ""):  # A multiplier takes a byte.
            of_a_group = (of_a_group - 1) * encoding.num_floats + encoding.num_factors
        return rows * (inputs * self.bits // 8 + self.groups(inputs) * of_a_group)

    def expand(self, weight: QuantizedWeight) -> Tensor:
        """Dequantises `weight` to a float32 matrix."""
        codes, scales, zeros, order = weight
        columns = torch.arange(codes.shape[1], device=codes.device)
        if encoding := ENCODINGS.get(self.encoding or ""):
            scales, offsets = encoding.scales_and_offsets(scales)
            group = columns // (encoding.subgroup_size or self.group_size)
            values = encoding.decode(codes) * scales[:, group]
            return values if offsets is None else values + offsets[:, group]
        group = columns // self.group_size
        centred = codes.float() - (self.middle if zeros is None else zeros.float()[:, group])
        values = centred * scales.float()[:, group]
        return values if order is None else values[:, order.argsort()]

    def compact(self, weight: QuantizedWeight) -> Packed:
        """Packs for the references: drops the absent tensors, and stores two 4-bit codes a byte."""
        codes = weight.codes
        if self.bits == 4:
            codes = functional.pad(codes, (0, codes.shape[1] % 2))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        return tuple(part for part in weight._replace(codes=codes) if part is not None)

    def expand_rows(self, packed: Packed, rows: Tensor | slice, inputs: int) -> Tensor:
        """Dequantises some rows of a weight that `compact` packed, to float32."""
        codes = packed[0][rows]
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)[:, :inputs]
        zeros = None if self.symmetric else packed[2][rows]
        order = packed[-1] if self.reordered else None
        return self.expand(QuantizedWeight(codes, packed[1][rows], zeros, order))


@dataclass(frozen=True, kw_only=True)
class QuantizedLinear(LinearBase):
    """A linear layer with a quantised weight. `pack_weight` packs that, and `pack` the bias.

    Unless `dtype` is float32, a kernel may quantise each row of its input to 8 bits, in fixed
    groups. A group's scale fits its largest input. With 8-bit weights, the kernel may enlarge the
    scale until the sum of each pair of neighbouring inputs fits too, and until, in each eight
    inputs, the magnitudes of every other pair add up to at most 253.
    """

    name = "quantized_linear"

    quantization: Quantization

    def pack_weight(self, weight: QuantizedWeight) -> Packed:
        """Packs a weight that is already on the device. The result may share its tensors."""
        return self.quantization.compact(weight)

    def __call__(self, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        """[tokens, in_features] -> [tokens, output_width]."""
        pieces = (
            self.quantization.expand_rows(weight, slice(at, at + ROWS_AT_ONCE), self.in_features)
            for at in range(0, self.out_features, ROWS_AT_ONCE)
        )
        y = torch.cat([functional.linear(x.float(), piece) for piece in pieces], dim=1)
        y = (y if bias is None else y + bias).to(x.dtype)
        return y if self.activation is None else self.activation(y)

    def lookup(self, ids: Tensor, weight: Packed) -> Tensor:
        rows = self.quantization.expand_rows(weight, ids, self.in_features)
        return rows.to(self.activation_dtype)


@dataclass(frozen=True, kw_only=True)
class QuantizedExperts(ExpertsBase):
    """The MoE op for quantised weights, which are never reordered.

    A kernel may quantise its inputs as it may for `QuantizedLinear`.
    """

    name = "quantized_experts"

    up_quantization: Quantization
    down_quantization: Quantization
    """It differs from `up_quantization` in the group size at most, unless the op is `mixed`."""
    mixed: bool = extension(False)
    """Whether the two schemes may differ in anything. If one is fp8, both are."""

    def quantization_of(self, name: str) -> Quantization:
        return self.up_quantization if name == "up" else self.down_quantization

    def pack_weight(self, name: str, weight: QuantizedWeight) -> Packed:
        """`name` is up or down."""
        return self.quantization_of(name).compact(weight)

    def __call__(self, x: Tensor, scores: Tensor, up: Packed, down: Packed) -> Tensor:
        return self.mix(x, scores, self._weights_of(up, down))

    def _weights_of(self, up: Packed, down: Packed) -> Callable[[int], tuple[Tensor, Tensor]]:
        def weights_of(expert: int) -> tuple[Tensor, Tensor]:
            ups = slice(expert * self.up_rows, (expert + 1) * self.up_rows)
            downs = slice(expert * self.width, (expert + 1) * self.width)
            return (
                self.up_quantization.expand_rows(up, ups, self.width),
                self.down_quantization.expand_rows(down, downs, self.inner),
            )

        return weights_of
