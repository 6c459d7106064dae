from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor
from torch.nn import functional

from polyrail.ops.base import Op

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu"]

FUNCTIONS: dict[ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True, kw_only=True)
class Activation(Op):
    """`f(x)`, or when gated `f(first half) * second half`."""

    name = "activation"

    kind: ActivationKind
    gated: bool = False

    def output_width(self, input_width: int) -> int:
        return input_width // 2 if self.gated else input_width

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, output_width(width)]."""
        if not self.gated:
            return FUNCTIONS[self.kind](x)
        gate, up = x.chunk(2, dim=-1)
        return FUNCTIONS[self.kind](gate) * up
