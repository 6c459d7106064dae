import math
from collections.abc import Iterator
from functools import partial

import torch

from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.lora import NO_ADAPTER, SegmentedLora


def cases() -> Iterator[Case]:
    def prepare(op: SegmentedLora, make: Inputs, slots: list[int]) -> Call:
        ranks = [op.max_rank, 1, 0, min(7, op.max_rank)]
        table, pieces = [], list[torch.Tensor]()
        for slot in range(3):
            entries: list[int] = []
            for part, width in enumerate(op.splits):
                rank = ranks[(slot + part) % len(ranks)]
                entries += [sum(map(len, pieces)), rank]
                pieces.append(make.normal(rank * op.in_features) / math.sqrt(op.in_features))
                pieces.append(make.normal(rank * width) / math.sqrt(max(rank, 1)))
            table.append(entries)
        y = make.activation(make.normal(len(slots), sum(op.splits)))
        x = make.activation(make.normal(len(slots), op.in_features))
        weights = make.parameter("weights", torch.cat(pieces))
        return partial(op, y, x, make.ints(slots), make.ints(table), weights)

    usual = SegmentedLora(in_features=256, splits=(256,), max_rank=16)
    odd = SegmentedLora(in_features=77, splits=(131, 5, 45), max_rank=37)
    yield Case("one-token", usual, partial(prepare, slots=[0]))
    yield Case(
        "odd", odd, partial(prepare, slots=[1, NO_ADAPTER, 2, 0, 1, *[0] * 7, 2, NO_ADAPTER])
    )
