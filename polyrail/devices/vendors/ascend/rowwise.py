"""Norms, activations and RoPE."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from polyrail import ops
from polyrail.devices.accelerator import ServedByTorch
from polyrail.devices.vendors.ascend.vendor import A2_AND_A3, A2_AND_LATER, Kernel, npu


class Norm(Kernel, ops.Norm):
    def unsupported(self) -> str | None:
        chips = ("310P", *A2_AND_LATER)
        return self.lacks("npu_add_rms_norm", chips) if self.kind == "rms" else None

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if self.kind == "layer":
            # torch-npu serves this call with its fused kernel.
            total = x if residual is None else x + residual
            return functional.layer_norm(total, (self.width,), weight, bias, self.eps), total
        if residual is None:
            y, total = npu.npu_rms_norm(x, weight, self.eps)[0], x
        else:
            y, _, total = npu.npu_add_rms_norm(x, residual, weight, self.eps)
        return y if bias is None else y + bias, total


class Activation(Kernel, ops.Activation):
    @property
    def swiglu(self) -> bool:
        return self.kind == "silu" and self.gated

    def unsupported(self) -> str | None:
        if self.swiglu:
            return self.lacks("npu_swiglu", ("310P", *A2_AND_LATER))
        return self.lacks("npu_gelu", ("A2", "310P")) if self.kind == "gelu" else None

    def __call__(self, x: Tensor) -> Tensor:
        # The 310P's op takes only rows of whole 32-value units.
        if self.swiglu and (self.device.chip != "310P" or x.shape[1] % 32 == 0):
            y: Tensor = npu.npu_swiglu(x.contiguous(), -1)
        elif self.kind == "gelu":
            width = self.output_width(x.shape[1])
            y = npu.npu_gelu(x[:, :width], approximate="none")
            y = y * x[:, width:] if self.gated else y
        else:
            y = super().__call__(x)
        return y


class ExactGelu(ServedByTorch, ops.Activation):
    """Replaces the reference, because on an NPU torch's GELU is always the tanh form."""

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind != "gelu":
            return super().__call__(x)
        width = self.output_width(x.shape[1])
        gate = x[:, :width].float()
        y = (gate * (1 + torch.erf(gate / math.sqrt(2))) / 2).to(x.dtype)
        return y * x[:, width:] if self.gated else y


class Rope(Kernel, ops.Rope):
    def unsupported(self) -> str | None:
        unit = 16 if self.activation_dtype == torch.float32 else 32
        if self.head_dim % unit or self.rotary_dim % unit:
            return f"heads and their rotary part must be multiples of {unit}"
        return self.lacks("npu_mrope", A2_AND_A3)

    def __call__(self, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        # The op looks each position up in a table, so the step's angles serve as that table,
        # indexed by row.
        rows = torch.arange(len(angles), device=angles.device)
        mode = "interleave" if self.interleaved else "half"
        q, k = npu.npu_mrope(rows, q, k, angles.to(q.dtype), self.head_dim, rotary_mode=mode)
        return q, k


class WholeHeadRope(Kernel, ops.Rope):
    """Llama's kind of RoPE, for the chips that lack the more general op."""

    def unsupported(self) -> str | None:
        if self.interleaved or self.rotary_dim != self.head_dim or self.head_dim not in (64, 128):
            return "it rotates only whole heads of 64 or 128, with pairs as in Llama"
        return self.lacks("npu_apply_rotary_pos_emb", ("310P", *A2_AND_LATER))

    def __call__(self, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        shape = 1, len(angles), -1, self.head_dim
        # The op rotates in place, and wants an angle for each value instead of each pair.
        q, k = (x.clone(memory_format=torch.contiguous_format).view(shape) for x in (q, k))
        cos, sin = (half.repeat(1, 2).view(shape) for half in angles.to(q.dtype).chunk(2, dim=-1))
        q, k = npu.npu_apply_rotary_pos_emb(q, k, cos, sin)
        return q.view(len(angles), -1), k.view(len(angles), -1)
