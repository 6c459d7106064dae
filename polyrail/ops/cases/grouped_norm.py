from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.norm import GroupedNorm

GROUPS = 3


def cases() -> Iterator[Case]:
    def prepare(op: GroupedNorm, make: Inputs, weighted_groups: int) -> Call:
        x, gate = (make.activation(make.normal(19, GROUPS * op.group_size) * 2) for _ in "xg")
        weight = make.floats(1 + make.normal(weighted_groups * op.group_size) / 3)
        return partial(op, x, gate if op.gate else None, weight if weighted_groups else None)

    op = GroupedNorm(group_size=21, eps=0.1)
    yield Case("weightless", op, partial(prepare, weighted_groups=0))
    yield Case("heads", replace(op, group_size=128), partial(prepare, weighted_groups=1))
    yield Case("gate-after", replace(op, gate="after"), partial(prepare, weighted_groups=1))
    wide = replace(op, group_size=1100, gate="before")
    yield Case("gate-before", wide, partial(prepare, weighted_groups=GROUPS))
