from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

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
