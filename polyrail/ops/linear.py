from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from polyrail.ops.activation import Activation
from polyrail.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class LinearBase(Op):
    """Computes `activation(x @ weight.T + bias)`, for float or quantised weights.

    A kernel may fuse the activation, or call it like any other bound op.
    """

    in_features: int
    out_features: int
    activation: Activation | None = None

    @property
    def output_width(self) -> int:
        if self.activation is None:
            return self.out_features
        return self.activation.output_width(self.out_features)

    def __call__(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def before_activation(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        """[tokens, in_features] -> [tokens, out_features], for an adapter to add to.

        A kernel overrides it if the way that it packs its weight depends on the activation.
        """
        return replace(self, activation=None)(x, weight, bias)


@dataclass(frozen=True, kw_only=True)
class Linear(LinearBase):
    """Before packing, `weight` is [out_features, in_features]."""

    name = "linear"

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, in_features] -> [tokens, output_width]."""
        # With AMX, torch reads past the end of a row, so a NaN beside a view would get in.
        y = functional.linear(x.to(weight.dtype).contiguous(), weight, bias).to(x.dtype)
        return y if self.activation is None else self.activation(y)

    def lookup(self, ids: Tensor, weight: Tensor) -> Tensor:
        """Looks up rows of the packed weight, so that a tied embedding needs no second copy."""
        return functional.embedding(ids, weight).to(self.activation_dtype)
