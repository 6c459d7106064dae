"""Linear layers on the C++ kernels, which take packed weights and a tuning."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.cpu.kernel import Kernel
from polyrail.devices.cpu.trial_matmul import COMPACT
from polyrail.devices.cpu.tuning import MatmulTuner
from polyrail.ops.encodings import ENCODINGS
from polyrail.ops.quantized import Packed, Quantization, QuantizedWeight


class Matmul(Kernel):
    @property
    def tuner(self) -> MatmulTuner:
        tuner: MatmulTuner = self.device.matmul_tuner
        return tuner


class Linear(Matmul, ops.Linear):
    extensions = ("variant",)

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    def pack(self, name: str, parameter: Tensor) -> Tensor:
        if name == "bias":
            return parameter.float()
        weight = parameter.contiguous()
        compact = self._compacted(weight)
        return packed_floats(self, [weight], self.gated)[0] if compact is None else compact

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        kind = None if self.activation is None else self.activation.function
        return self._multiply(x, weight, bias, kind, self.output_width)

    def before_activation(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(x, weight, bias, None, self.out_features)

    def _multiply(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, kind: str | None, width: int
    ) -> Tensor:
        out = self.native.output(x.shape[0], width)
        if weight.dtype == torch.uint8:
            name, tuning = "compact_linear", self.tuner.tuning(COMPACT)
        else:
            name, tuning = "linear", self.tuner.tuning(ops.dtype_name(weight.dtype))
        self.call(name, tuning, x, weight, bias, kind, self.gated, out)
        return out

    def lookup(self, ids: Tensor, weight: Tensor) -> Tensor:
        out = self.native.output(ids.shape[0], self.in_features)
        name = "lookup_compact" if weight.dtype == torch.uint8 else "lookup_linear"
        self.call(name, ids, weight, self.out_features, self.gated, out)
        return out

    def _compacted(self, weight: Tensor) -> Tensor | None:
        """Packs bfloat16 losslessly in 12 bits, if that is faster and the values allow it."""
        if weight.dtype != torch.bfloat16 or not self.tuner.compacts(weight.numel()):
            return None
        if (size := self.native.calls.compact_size(weight, self.gated)) is None:
            return None
        packed = self.native.weights.zeros(size, torch.uint8)
        self.call("pack_compact", weight, self.gated, packed)
        return packed


class LatentProjection(Matmul, ops.LatentProjection):
    def pack(self, name: str, parameter: Tensor) -> Tensor:
        """Each head's row holds its key half, transposed, and then its value half."""
        keys, values = self._by_head(parameter).split([self.key_dim, self.value_dim], dim=1)
        halves = [half.contiguous().unbind() for half in (keys.mT, values)]
        sizes = [self.native.calls.packed_size(half[0], False) for half in halves]
        packed = self.native.weights.zeros(self.heads * sum(sizes), parameter.dtype)
        packed = packed.view(self.heads, -1)
        for half, rows in zip(halves, packed.split(sizes, dim=1), strict=True):
            for weight, row in zip(half, rows, strict=True):
                self.call("pack_linear", weight, False, row)
        return packed

    def absorb(self, q: Tensor, weight: Tensor) -> Tensor:
        keys = weight[:, : self._key_size]
        return self._multiply(q, keys, self.key_dim, self.rank, self.rope_dim)

    def __call__(self, latents: Tensor, weight: Tensor) -> Tensor:
        return self._multiply(latents, weight[:, self._key_size :], self.rank, self.value_dim, 0)

    @cached_property
    def _key_size(self) -> int:
        shaped = torch.empty(self.rank, self.key_dim, dtype=self.dtype, device="cpu")
        return int(self.native.calls.packed_size(shaped, False))

    def _multiply(
        self, x: Tensor, packed: Tensor, inputs: int, outputs: int, copied: int
    ) -> Tensor:
        out = self.native.output(x.shape[0], self.heads * (copied + outputs))
        tuning = self.tuner.tuning(ops.dtype_name(self.dtype))
        self.call("headwise_linear", tuning, x, packed, inputs, outputs, out)
        return out


def packed_floats(kernel: Matmul, weights: Sequence[Tensor], gated: bool) -> Tensor:
    """Packs weights of one shape in the order that the matmul reads them, one weight a row."""
    kernel.tuner.prepare(ops.dtype_name(weights[0].dtype), len(weights) * weights[0].numel())
    size = kernel.native.calls.packed_size(weights[0], gated)
    packed = kernel.native.weights.zeros(len(weights) * size, weights[0].dtype).view(-1, size)
    for weight, row in zip(weights, packed, strict=True):
        kernel.call("pack_linear", weight.contiguous(), gated, row)
    return packed


class QuantizedLinear(Matmul, ops.QuantizedLinear):
    extensions = ("variant", "encoding")

    @cached_property
    def layout(self) -> Any:
        gated = self.activation is not None and self.activation.gated
        return quantized_layout(self, self.quantization, self.in_features, self.out_features, gated)

    def pack(self, name: str, parameter: Tensor) -> Tensor:
        return parameter.float()

    def pack_weight(self, weight: QuantizedWeight) -> Packed:
        return (packed_codes(self, self.layout, self.quantization, weight, count=1)[0],)

    def __call__(self, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        kind = None if self.activation is None else self.activation.function
        return self._multiply(x, weight, bias, kind, self.output_width)

    def before_activation(self, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        return self._multiply(x, weight, bias, None, self.out_features)

    def _multiply(
        self, x: Tensor, weight: Packed, bias: Tensor | None, kind: str | None, width: int
    ) -> Tensor:
        out = self.native.output(x.shape[0], width)
        tuning = self.tuner.tuning(tuned_as(self.quantization))
        self.call("quantized_linear", tuning, self.layout, x, *weight, bias, kind, out)
        return out

    def lookup(self, ids: Tensor, weight: Packed) -> Tensor:
        out = self.native.output(ids.shape[0], self.in_features)
        self.call("lookup_quantized", self.layout, ids, *weight, out)
        return out


def tuned_as(of: Quantization) -> str:
    """An encoding takes the tuning of the integer weights that are nearest to it in size."""
    return "int8" if of.bits == 8 else "int4"


def quantized_layout(
    kernel: Matmul, of: Quantization, inputs: int, outputs: int, gated: bool
) -> Any:
    # An input that is split into a sum of three 8-bit terms is as precise as in float32.
    input_terms = 3 if kernel.dtype == torch.float32 else 1
    calls, shape = kernel.native.calls, (inputs, outputs, gated)
    if of.encoding == "fp8":
        return calls.fp8_layout(*shape, of.group_size)
    if of.encoding:
        return calls.integer_layout(*shape, of.encoding, of.group_size, input_terms)
    facts = of.bits, of.group_size, of.symmetric, of.reordered, ops.dtype_name(of.scale_dtype)
    return calls.quantized_layout(*shape, *facts, input_terms)


def packed_codes(
    kernel: Matmul, layout: Any, of: Quantization, weight: QuantizedWeight, count: int
) -> Tensor:
    """Like `packed_floats`, for `count` quantised weights that are stacked by rows."""
    kernel.tuner.prepare(tuned_as(of), weight.codes.numel())
    floats, integers = weight.scales.to(of.scale_dtype), weight.zeros
    if (encoding := ENCODINGS.get(of.encoding or "")) and encoding.subgroup_size:
        integers = floats[..., encoding.num_floats :].to(torch.int8).view(torch.uint8).flatten(1)
        floats = floats[..., : encoding.num_floats]
    float_bytes = floats.flatten().contiguous().view(torch.uint8).view(len(floats), -1)
    parts = weight.codes, float_bytes, integers
    pieces = [[None] * count if part is None else part.contiguous().chunk(count) for part in parts]
    packed = kernel.native.weights.zeros(count * layout.size(), torch.uint8).view(count, -1)
    for row, *piece in zip(packed, *pieces, strict=True):
        if encoding:
            kernel.call("pack_encoded", layout, *piece, row)
        else:
            kernel.call("pack_quantized", layout, *piece, weight.order, row)
    return packed


class SegmentedLora(Kernel, ops.SegmentedLora):
    def __call__(
        self, y: Tensor, x: Tensor, slots: Tensor, table: Tensor, weights: Tensor
    ) -> Tensor:
        out = self.native.output(*y.shape)
        self.call("segmented_lora", y, x, slots, table, weights, self.splits, self.max_rank, out)
        return out


MATMULS = (Linear, LatentProjection, QuantizedLinear, SegmentedLora)
