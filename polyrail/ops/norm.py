from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class Norm(Op):
    """Adds a branch to the residual stream, then applies RMSNorm or LayerNorm to the sum."""

    name = "norm"

    kind: Literal["rms", "layer"]
    width: int
    eps: float

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """[tokens, width] -> the normalised sum, and the sum itself."""
        total = x if residual is None else x + residual
        y = total.float()
        if self.kind == "layer":
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps) * weight
        if bias is not None:
            y = y + bias
        return y.to(x.dtype), total


@dataclass(frozen=True, kw_only=True)
class GroupedNorm(Op):
    """RMSNorm over each group of a row, such as each head, with an optional SiLU gate."""

    name = "grouped_norm"

    group_size: int
    eps: float
    gate: Literal["before", "after"] | None = None
    """Whether the gate multiplies the norm's input, as in Mamba2, or its output, as in DeltaNet."""

    def __call__(self, x: Tensor, gate: Tensor | None, weight: Tensor | None) -> Tensor:
        """`x` and `gate` are [tokens, width]. `weight` covers a row, or one group for them all."""
        y: Tensor = x.float()
        if gate is not None and self.gate == "before":
            y = y * functional.silu(gate.float())
        y = y.reshape(len(y), -1, self.group_size)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps)
        y = (y if weight is None else y * weight.view(-1, self.group_size)).flatten(1)
        if gate is not None and self.gate == "after":
            y = y * functional.silu(gate.float())
        return y.to(x.dtype)
