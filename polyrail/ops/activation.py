from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor
from torch.nn import functional

from polyrail.ops.base import Op, extension

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu"]

FUNCTIONS: dict[ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702


@dataclass(frozen=True, kw_only=True)
class Activation(Op):
    """`f(x)`, or when gated `f(first half) * second half`."""

    name = "activation"

    kind: ActivationKind
    gated: bool = False
    variant: Literal["squared", "clamped"] | None = extension(None)
    """ReLU may be "squared". A gated SiLU may be "clamped", which makes it gpt-oss's SwiGLU.

    A kernel that holds an activation must list this extension too, since it may fuse the two.
    """

    @property
    def function(self) -> str:
        """The name by which kernels know it, such as "silu" or "squared_relu"."""
        return f"{self.variant}_{self.kind}" if self.variant else self.kind

    def output_width(self, input_width: int) -> int:
        return input_width // 2 if self.gated else input_width

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, output_width(width)]."""
        if not self.gated:
            return self._apply(x)
        gate, up = x.chunk(2, dim=-1)
        if self.variant == "clamped":
            gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
            return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
        return self._apply(gate) * up

    def _apply(self, x: Tensor) -> Tensor:
        y = FUNCTIONS[self.kind](x)
        return y.square() if self.variant == "squared" else y
