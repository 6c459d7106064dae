from collections.abc import Iterator
from functools import partial

from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.elementwise import Add, Concat, Gate, Scale


def cases() -> Iterator[Case]:
    def add(op: Add, make: Inputs, tokens: int, width: int) -> Call:
        return partial(op, *(make.activation(make.normal(tokens, width)) for _ in "xy"))

    def scale(op: Scale, make: Inputs, by_row: bool = False, spread: float = 3) -> Call:
        x = make.activation(make.normal(19, 77) * spread)
        return partial(op, x, make.floats(make.normal(19)) if by_row else None)

    def pair(op: Gate | Concat, make: Inputs, widths: tuple[int, int]) -> Call:
        return partial(op, *(make.activation(make.normal(19, width) * 3) for width in widths))

    yield Case("plain", Gate(), partial(pair, widths=(77, 77)))
    yield Case("sigmoid", Gate(sigmoid=True), partial(pair, widths=(1100, 1100)))
    yield Case("one-column", Gate(sigmoid=True), partial(pair, widths=(77, 1)))
    yield Case("odd", Concat(), partial(pair, widths=(21, 1100)))
    for tokens, width in ((1, 4096), (19, 77)):
        yield Case(f"{tokens}x{width}", Add(), partial(add, tokens=tokens, width=width))
    yield Case("factor", Scale(factor=45.25), scale)
    yield Case("rows", Scale(factor=0.7), partial(scale, by_row=True))
    yield Case("soft-cap", Scale(factor=0.7, soft_cap=2.0), partial(scale, by_row=True))
    yield Case("soft-cap-large", Scale(soft_cap=30.0), partial(scale, spread=2000))
