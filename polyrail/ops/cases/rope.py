from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.rope import Rope, RopeAngles


def cases() -> Iterator[Case]:
    def angles(op: RopeAngles, make: Inputs) -> Call:
        frequencies = make.floats(1e4 ** -torch.linspace(0, 1, 21))
        return partial(op, make.ints([0, 1, 700, 131071]), frequencies, None)

    def stretched(op: RopeAngles, make: Inputs, pairs: int) -> Call:
        # The largest position gets a stretch of 1, because it would magnify the rounding error of
        # any other stretch.
        positions, stretches = make.ints([0, 7, 23, 131071]), make.floats([2, 31, 1.5, 1])
        return partial(op, positions, make.floats(1e4 ** -torch.linspace(0, 1, pairs)), stretches)

    def turn(op: Rope, make: Inputs) -> Call:
        q, k = (make.activation(make.normal(11, heads * op.head_dim)) for heads in (6, 2))
        angle = make.normal(11, op.rotary_dim // 2) * 3
        return partial(op, q, k, make.floats(torch.cat([angle.cos(), angle.sin()], dim=-1)))

    yield Case("far", RopeAngles(), angles)
    yield Case("amplitude", RopeAngles(amplitude=1.14), angles)
    yield Case("stretched", RopeAngles(), partial(stretched, pairs=21))
    yield Case("stretched-one-pair", RopeAngles(amplitude=0.8), partial(stretched, pairs=1))
    for head_dim, rotary_dim in ((128, 128), (64, 32), (10, 10)):
        op = Rope(head_dim=head_dim, rotary_dim=rotary_dim)
        yield Case(f"{rotary_dim}of{head_dim}", op, turn)
        yield Case(f"{rotary_dim}of{head_dim}-interleaved", replace(op, interleaved=True), turn)
