"""Quantised weights on torch-npu's products, which take them as `(code + offset) * scale`."""

import torch
from torch import Tensor
from torch.nn import functional

from polyrail import ops
from polyrail.devices.vendors.ascend.experts import LONGEST_ROW, GroupedExperts
from polyrail.devices.vendors.ascend.vendor import A2_AND_A3, Kernel, npu

IN_WORD = 8
"""4-bit codes of neighbouring outputs share an int32, the first in the lowest bits."""


class QuantizedLinear(Kernel, ops.QuantizedLinear):
    """The matmul op limits its number of outputs, so a weight is split into equal slabs of them."""

    def unsupported(self) -> str | None:
        if self.in_features > LONGEST_ROW:
            return f"it takes rows of {LONGEST_ROW} values at most"
        chips = (*A2_AND_A3, "310P") if self._by_output else A2_AND_A3
        return _refusal(self) or self.lacks("npu_weight_quant_batchmatmul", chips)

    def pack(self, name: str, parameter: Tensor) -> Tensor:
        bias = parameter.float() if self.dtype == torch.bfloat16 else parameter
        return self._in_slabs(bias[:, None])[..., 0]

    def pack_weight(self, weight: ops.QuantizedWeight) -> ops.Packed:
        codes, scales, offsets = map(self._in_slabs, _signed(weight, self.quantization, self.dtype))
        codes = codes.contiguous() if self._by_output else _by_input(codes, self.quantization)
        parts = [codes, scales.mT.contiguous()]
        if not self.quantization.symmetric:
            parts.append(offsets.mT.contiguous())
        return tuple(parts) if weight.order is None else (*parts, weight.order)

    def __call__(self, x: Tensor, weight: ops.Packed, bias: Tensor | None) -> Tensor:
        codes, scales, *_ = weight
        x = x.index_select(1, weight[-1]) if self.quantization.reordered else x.contiguous()
        grouped = scales.shape[1] > 1
        slabs = [
            npu.npu_weight_quant_batchmatmul(
                x,
                codes[slab].T if self._by_output else codes[slab],
                scales[slab].squeeze(0),
                None if self.quantization.symmetric else weight[2][slab].squeeze(0),
                bias=None if bias is None else bias[slab],
                antiquant_group_size=self.quantization.group_size if grouped else 0,
            )
            for slab in range(len(codes))
        ]
        y: Tensor = (torch.cat(slabs, 1) if len(slabs) > 1 else slabs[0])[:, : self.out_features]
        return y if self.activation is None else self.activation(y)

    def lookup(self, ids: Tensor, weight: ops.Packed) -> Tensor:
        of, (codes, scales, *_) = self.quantization, weight
        slab, output = ids // scales.shape[2], ids % scales.shape[2]
        if of.bits == 8:
            codes = codes[slab, output] if self._by_output else codes[slab, :, output]
        else:
            shifts = (output % IN_WORD * 4).int()[:, None]
            codes = (((codes[slab, :, output // IN_WORD] >> shifts) & 15) ^ 8) - 8
        group = torch.arange(self.in_features, device=ids.device) // of.group_size
        values: Tensor = codes.float()
        if not of.symmetric:
            values = values + weight[2][slab, :, output][:, group]
        values = (values * scales[slab, :, output][:, group]).to(self.activation_dtype)
        return values[:, weight[-1].argsort()] if of.reordered else values

    @property
    def _by_output(self) -> bool:
        """Whether an output's codes are contiguous, as the vendor advises for ungrouped scales."""
        return self.quantization.bits == 8 and self.quantization.groups(self.in_features) == 1

    def _in_slabs(self, rows: Tensor) -> Tensor:
        """[out_features, ...] -> [slabs, outputs, ...], padded so that a slab fills whole words."""
        words = -(-self.out_features // IN_WORD)
        slabs = -(-words // (LONGEST_ROW // IN_WORD))
        if short := -self.out_features % (slabs * IN_WORD):
            rows = functional.pad(rows, (0, 0, 0, short))
        return rows.reshape(slabs, -1, *rows.shape[1:])


class QuantizedExperts(GroupedExperts, ops.QuantizedExperts):
    def unsupported(self) -> str | None:
        for of, inputs in (self.up_quantization, self.width), (self.down_quantization, self.inner):
            if of.groups(inputs) > 1 and (of.bits == 8 or not of.symmetric):
                return "it takes groups only of symmetric 4-bit codes"
        if self.up_quantization.bits == 4 and (self.width % IN_WORD or self.up_rows % IN_WORD):
            return f"it takes 4-bit experts only with outputs in multiples of {IN_WORD}"
        if self.up_rows > LONGEST_ROW:
            return f"it takes rows of {LONGEST_ROW} values at most"
        lacking = self.lacks("npu_grouped_matmul", A2_AND_A3)
        return _refusal(self) or lacking or super().unsupported()

    def pack_weight(self, name: str, weight: ops.QuantizedWeight) -> ops.Packed:
        of = self.up_quantization if name == "up" else self.down_quantization
        codes, *others = (
            part.unflatten(0, (self.experts, -1)) for part in _signed(weight, of, self.dtype)
        )
        # The matmul op infers the group size from the number of groups, so a short last group must
        # be padded.
        if (groups := weight.scales.shape[1]) > 1:
            codes = functional.pad(codes, (0, groups * of.group_size - codes.shape[2]))
        return _by_input(codes, of), *(part.mT.squeeze(1).contiguous() for part in others)

    def __call__(self, x: Tensor, scores: Tensor, up: ops.Packed, down: ops.Packed) -> Tensor:
        return self.mixture(x, scores, up, down)

    def multiply(self, x: Tensor, weights: ops.Packed, sizes: Tensor) -> Tensor:
        codes, scales, offsets = weights
        if short := codes.shape[1] - x.shape[1]:
            x = functional.pad(x, (0, short))
        return self.product(x, codes, sizes, antiquant_scale=[scales], antiquant_offset=[offsets])


def _refusal(op: Kernel) -> str | None:
    return "it takes float16 and bfloat16, not float32" if op.dtype == torch.float32 else None


def _signed(
    weight: ops.QuantizedWeight, of: ops.Quantization, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """int8 codes, and the scales and offsets that go with them."""
    scales = weight.scales.to(dtype)
    offsets = (
        torch.zeros_like(scales) if weight.zeros is None else of.middle - weight.zeros.to(dtype)
    )
    return (weight.codes.short() - of.middle).to(torch.int8), scales, offsets


def _by_input(codes: Tensor, of: ops.Quantization) -> Tensor:
    """[matrices, outputs, inputs] -> [matrices, inputs, outputs or their words]."""
    if of.bits == 8:
        return codes.mT.contiguous()
    # torch-npu's own packer would copy each weight to the host as an int32, and pack it there.
    low, high = codes[:, 0::2], codes[:, 1::2]
    return (high * 16 + (low & 15)).mT.contiguous().view(torch.int32)
