import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyrail.ops.activation import Activation
from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.experts import Experts
from polyrail.ops.quantized import QuantizedExperts

SQUARED_RELU = Activation(kind="relu", variant="squared")
CLAMPED_SILU = Activation(kind="silu", gated=True, variant="clamped")


def call(
    op: Experts | QuantizedExperts, make: Inputs, x: Tensor, scores: Tensor, up: Any, down: Any
) -> Call:
    """Calls the op as a model does. One that is routed outside gets a random routing."""
    if not op.routed_outside:
        return partial(op, x, scores, up, down)
    shares, ids = make.normal(len(x), op.experts).topk(op.chosen)
    biases = [
        make.parameter(name, make.normal(op.experts * rows) * spread) if op.biased else None
        for name, rows, spread in (("up_bias", op.up_rows, 4), ("down_bias", op.width, 1))
    ]
    routing = make.floats(shares.sigmoid()), make.ints(ids.tolist())
    return partial(op.apply, x, *routing, up, down, *biases)


def cases() -> Iterator[Case]:
    def prepare(
        op: Experts, make: Inputs, tokens: int, routing: Callable[[Tensor], Tensor] = torch.clone
    ) -> Call:
        x = make.activation(make.normal(tokens, op.width))
        scores = make.activation(routing(make.normal(tokens, op.experts)))
        up = make.normal(op.experts * op.up_rows, op.width) / math.sqrt(op.width)
        down = make.normal(op.experts * op.width, op.inner) / math.sqrt(op.inner)
        return call(op, make, x, scores, make.parameter("up", up), make.parameter("down", down))

    def two_in_three_unused(scores: Tensor) -> Tensor:
        return scores - 20 * (torch.arange(scores.shape[1]) % 3 != 1)

    silu, gelu = (Activation(kind=kind, gated=True) for kind in ("silu", "gelu_tanh"))
    few = Experts(experts=8, chosen=2, width=128, inner=192, renormalised=True, activation=silu)
    many = replace(few, experts=60, chosen=8, width=64, inner=32, renormalised=False)
    odd = replace(few, experts=5, chosen=3, width=77, inner=45, activation=gelu)
    yield Case("2-of-8", few, partial(prepare, tokens=37))
    yield Case("2-of-8-one-token", few, partial(prepare, tokens=1))
    yield Case("8-of-60", many, partial(prepare, tokens=29))
    yield Case("8-of-60-one-token", many, partial(prepare, tokens=1))
    yield Case("odd", odd, partial(prepare, tokens=11))
    yield Case("all-chosen", replace(odd, chosen=5), partial(prepare, tokens=3))
    yield Case("ties", odd, partial(prepare, tokens=23, routing=torch.round))
    yield Case("unused", few, partial(prepare, tokens=450, routing=two_in_three_unused))
    routed = replace(odd, routed_outside=True)
    yield Case("routed", replace(few, routed_outside=True), partial(prepare, tokens=37))
    yield Case("ungated", replace(routed, activation=SQUARED_RELU), partial(prepare, tokens=11))
    biased = replace(routed, activation=CLAMPED_SILU, biased=True)
    yield Case("biased", biased, partial(prepare, tokens=11))
