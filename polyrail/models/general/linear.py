"""Makes a module's linear layers and embeddings call ours."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from polyrail.models.general.tensors import holding, release
from polyrail.models.layers.basic import Embedding, GateLinear, Layer, Linear

ROUTER_NAMES = {"gate", "router"}
NARROWEST_QUANTIZED = 16


def is_linear(part: nn.Module) -> bool:
    """A subclass that has a `forward` of its own, such as a router, stays in torch."""
    from transformers.pytorch_utils import Conv1D

    return type(part).forward in (nn.Linear.forward, Conv1D.forward)


def linear_layer(weight: Tensor, bias: Tensor | None, kind: type[Linear] = Linear) -> Linear:
    outputs, inputs = weight.shape
    return holding(lambda: kind(inputs, [outputs], bias is not None), weight=weight, bias=bias)


def swap_linear(part: Any, path: str) -> Linear:
    weight = part.weight if isinstance(part, nn.Linear) else part.weight.T
    steers = ROUTER_NAMES.intersection(path.split(".")) or min(weight.shape) < NARROWEST_QUANTIZED
    layer = linear_layer(weight, part.bias, GateLinear if steers else Linear)

    def forward(x: Tensor) -> Tensor:
        return layer.forward(as_rows(x, layer)).view(*x.shape[:-1], -1).to(x.dtype)

    release(part)
    part.forward = forward
    return layer


def as_rows(x: Tensor, layer: Layer[Any]) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous().to(layer.op.activation_dtype)


def swap_embedding(part: Any, tied_to: Linear | None) -> Embedding | None:
    """Returns the new table, if the embedding needs one of its own."""
    table = None if tied_to else holding(lambda: Embedding(*part.weight.shape), weight=part.weight)
    release(part)
    part.__class__ = _with_our_lookup(part.__class__)
    part.lookup = tied_to.lookup if tied_to else table and table.forward
    return table


class _Lookup(nn.Embedding):
    lookup: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.lookup(input.flatten().int().contiguous()).view(*input.shape, -1)


@cache
def _with_our_lookup(kind: Any) -> type:
    """A subclass may scale or normalise what `super().forward` returns, so ours goes below it."""
    return _Lookup if kind is nn.Embedding else type(kind.__name__, (kind, _Lookup), {})
