from collections.abc import Iterator
from functools import partial
from typing import get_args

from polyrail.ops.activation import Activation, ActivationKind
from polyrail.ops.conformance import Call, Case, Inputs


def cases() -> Iterator[Case]:
    def prepare(op: Activation, make: Inputs, spread: float = 2, half: int = 173) -> Call:
        return partial(op, make.activation(make.normal(7, 2 * half) * spread))

    for kind in get_args(ActivationKind):
        yield Case(kind, Activation(kind=kind), prepare)
        yield Case(f"{kind}-gated", Activation(kind=kind, gated=True), prepare)
        yield Case(f"{kind}-aligned", Activation(kind=kind, gated=True), partial(prepare, half=256))
        yield Case(f"{kind}-large", Activation(kind=kind), partial(prepare, spread=200))
    squared = Activation(kind="relu", variant="squared")
    clamped = Activation(kind="silu", gated=True, variant="clamped")
    yield Case("squared-relu", squared, prepare)
    yield Case("clamped-silu", clamped, partial(prepare, spread=6))
