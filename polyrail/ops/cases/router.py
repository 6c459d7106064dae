import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.router import Router


def cases() -> Iterator[Case]:
    def prepare(op: Router, make: Inputs, tokens: int = 29, given: str = "") -> Call:
        x = make.activation(make.normal(tokens, op.width))
        weight = make.floats(make.normal(op.experts, op.width) / math.sqrt(op.width))
        vectors = {
            "bias": make.normal(op.experts),
            "selection": make.normal(op.experts) / 4,
            "scales": 1 + make.normal(op.experts) / 4,
        }
        optional = [make.floats(one) if name in given else None for name, one in vectors.items()]
        packed = op.pack("weight", weight)

        def call() -> Tensor:
            """Gives each expert's routing weight, in which a near tie for a rank does not show."""
            shares, ids = op(x, packed, *optional)
            return shares.new_zeros(tokens, op.experts).scatter(1, ids.long(), shares)

        return call

    op = Router(width=77, experts=60, chosen=6)
    grouped = replace(op, groups=5, chosen_groups=2, factor=2.5)
    yield Case("softmax", op, partial(prepare, given="bias, scales"))
    yield Case("one-token", replace(op, renormalised=False), partial(prepare, tokens=1))
    yield Case("selection-bias", replace(op, min_sum=0.2), partial(prepare, given="selection"))
    yield Case(
        "sigmoid-groups", replace(grouped, scoring="sigmoid"), partial(prepare, given="selection")
    )
    yield Case("best-of-groups", replace(grouped, group_rank_by=1, renormalised=False), prepare)
