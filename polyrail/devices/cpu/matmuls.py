"""Linear layers and experts on the C++ kernels, which take packed weights and a tuning."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.cpu.kernel import Kernel
from polyrail.devices.cpu.trial_matmul import COMPACT
from polyrail.devices.cpu.tuning import MatmulTuner
from polyrail.ops.quantized import Packed, Quantization, QuantizedWeight


class Matmul(Kernel):
    @property
    def tuner(self) -> MatmulTuner:
        tuner: MatmulTuner = self.device.matmul_tuner
        return tuner


class Linear(Matmul, ops.Linear):
    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    def pack(self, name: str, parameter: Tensor) -> Tensor:
        if name == "bias":
            return parameter.float()
        weight = parameter.contiguous()
        compact = self._compacted(weight)
        return _packed(self, [weight], self.gated)[0] if compact is None else compact

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = self.native.output(x.shape[0], self.output_width)
        kind = None if self.activation is None else self.activation.kind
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


class Experts(Matmul, ops.Experts):
    def pack(self, name: str, parameter: Tensor) -> Tensor:
        return _packed(self, parameter.chunk(self.experts), gated=name == "up")

    def __call__(self, x: Tensor, scores: Tensor, up: Tensor, down: Tensor) -> Tensor:
        out = self.native.output(*x.shape)
        facts = self.inner, self.chosen, self.renormalised, self.activation.kind
        tuning = self.tuner.tuning(ops.dtype_name(up.dtype))
        self.call("experts", tuning, x, scores, up, down, *facts, out)
        return out


def _packed(kernel: Matmul, weights: Sequence[Tensor], gated: bool) -> Tensor:
    """Packs weights of one shape in the order that the matmul reads them, one weight a row."""
    kernel.tuner.prepare(ops.dtype_name(weights[0].dtype), len(weights) * weights[0].numel())
    size = kernel.native.calls.packed_size(weights[0], gated)
    packed = kernel.native.weights.zeros(len(weights) * size, weights[0].dtype).view(-1, size)
    for weight, row in zip(weights, packed, strict=True):
        kernel.call("pack_linear", weight.contiguous(), gated, row)
    return packed


class QuantizedLinear(Matmul, ops.QuantizedLinear):
    @cached_property
    def layout(self) -> Any:
        gated = self.activation is not None and self.activation.gated
        return _layout(self, self.quantization, self.in_features, self.out_features, gated)

    def pack(self, name: str, parameter: Tensor) -> Tensor:
        return parameter.float()

    def pack_weight(self, weight: QuantizedWeight) -> Packed:
        return (_packed_codes(self, self.layout, self.quantization, weight, count=1)[0],)

    def __call__(self, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        out = self.native.output(x.shape[0], self.output_width)
        kind = None if self.activation is None else self.activation.kind
        tuning = self.tuner.tuning(f"int{self.quantization.bits}")
        self.call("quantized_linear", tuning, self.layout, x, *weight, bias, kind, out)
        return out

    def lookup(self, ids: Tensor, weight: Packed) -> Tensor:
        out = self.native.output(ids.shape[0], self.in_features)
        self.call("lookup_quantized", self.layout, ids, *weight, out)
        return out


class QuantizedExperts(Matmul, ops.QuantizedExperts):
    @cached_property
    def layouts(self) -> dict[str, Any]:
        return {
            "up": _layout(self, self.up_quantization, self.width, 2 * self.inner, gated=True),
            "down": _layout(self, self.down_quantization, self.inner, self.width, gated=False),
        }

    def pack_weight(self, name: str, weight: QuantizedWeight) -> Packed:
        return (
            _packed_codes(self, self.layouts[name], self.up_quantization, weight, self.experts),
        )

    def __call__(self, x: Tensor, scores: Tensor, up: Packed, down: Packed) -> Tensor:
        out = self.native.output(*x.shape)
        facts = self.chosen, self.renormalised, self.activation.kind
        tuning, layouts = (
            self.tuner.tuning(f"int{self.up_quantization.bits}"),
            self.layouts.values(),
        )
        self.call("quantized_experts", tuning, *layouts, x, scores, *up, *down, *facts, out)
        return out


def _layout(kernel: Matmul, of: Quantization, inputs: int, outputs: int, gated: bool) -> Any:
    # An input that is split into a sum of three 8-bit terms is as precise as in float32.
    input_terms = 3 if kernel.dtype == torch.float32 else 1
    facts = of.bits, of.group_size, of.symmetric, of.reordered, ops.dtype_name(of.scale_dtype)
    return kernel.native.calls.quantized_layout(inputs, outputs, gated, *facts, input_terms)


def _packed_codes(
    kernel: Matmul, layout: Any, of: Quantization, weight: QuantizedWeight, count: int
) -> Tensor:
    """Like `_packed`, for `count` quantised weights that are stacked by rows."""
    kernel.tuner.prepare(f"int{of.bits}", weight.codes.numel())
    scale_bytes = weight.scales.to(of.scale_dtype).flatten().view(torch.uint8)
    parts = weight.codes, scale_bytes.view(len(weight.scales), -1), weight.zeros
    pieces = [[None] * count if part is None else part.contiguous().chunk(count) for part in parts]
    packed = kernel.native.weights.zeros(count * layout.size(), torch.uint8).view(count, -1)
    for row, *piece in zip(packed, *pieces, strict=True):
        kernel.call("pack_quantized", layout, *piece, weight.order, row)
    return packed


MATMULS = (Linear, Experts, QuantizedLinear, QuantizedExperts)
