"""Elementwise arithmetic that is not fused into a larger op."""

from dataclasses import dataclass

import torch
from torch import Tensor

from polyrail.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class Add(Op):
    name = "add"

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """Both are [tokens, width]."""
        return x + y


@dataclass(frozen=True, kw_only=True)
class Scale(Op):
    """Multiplies by `factor` and by an optional factor per row, then applies a tanh soft cap."""

    name = "scale"

    factor: float = 1
    soft_cap: float | None = None

    def __call__(self, x: Tensor, row_factors: Tensor | None) -> Tensor:
        """[tokens, width], float32 [tokens] -> [tokens, width]."""
        y = x.float() * (self.factor if row_factors is None else self.factor * row_factors[:, None])
        if self.soft_cap is not None:
            y = torch.tanh(y / self.soft_cap) * self.soft_cap
        return y.to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class Gate(Op):
    """Multiplies by a gate, or by the gate's sigmoid."""

    name = "gate"

    sigmoid: bool = False

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        """`x` is [tokens, width]. `gate` has the same shape, or is [tokens, 1]."""
        return (x.float() * (gate.float().sigmoid() if self.sigmoid else gate)).to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class Concat(Op):
    name = "concat"

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """[tokens, a], [tokens, b] -> [tokens, a + b]."""
        return torch.cat([x, y], dim=1)
