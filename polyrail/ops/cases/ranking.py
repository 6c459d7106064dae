import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.sampling import LogSoftmax, TopK


def cases() -> Iterator[Case]:
    yield from _log_softmax()
    yield from _top_k()


def _log_softmax() -> Iterator[Case]:
    def tempered(op: LogSoftmax, make: Inputs, vocabulary: int) -> Call:
        logits = make.normal(3, vocabulary) * 4 + 100
        logits[:, 1::7] = -math.inf
        return partial(op, make.activation(logits), make.floats([1, 0.7, 3]))

    def edges(op: LogSoftmax, make: Inputs) -> Call:
        inf, nan = math.inf, math.nan
        logits = torch.tensor([[-inf, 2, -inf], [-inf] * 3, [1, nan, 3], [1, inf, 3], [1, 2, 3]])
        return partial(op, make.activation(logits), make.floats([1] * 5))

    yield Case("tempered", LogSoftmax(), partial(tempered, vocabulary=1003))
    yield Case("wide", LogSoftmax(), partial(tempered, vocabulary=50257))
    yield Case("edges", LogSoftmax(), edges)


def _top_k() -> Iterator[Case]:
    def distinct(op: TopK, make: Inputs, vocabulary: int, k: int) -> Call:
        rising = torch.arange(vocabulary)
        shuffled = (torch.tensor(make.permutation(vocabulary)) for _ in "ab")
        scores = torch.stack([rising, rising.flip(0), *shuffled]) / 16 - 40
        scores[3, vocabulary // 2], scores[3, -1] = math.nan, math.inf
        return partial(op, make.floats(scores), k)

    def tied(op: TopK, make: Inputs) -> Call:
        """Accepts any of the tied ids, as long as each has the reported value and is distinct."""
        values = make.normal(4, 1003).round()
        values[1, :-3], values[2], values[3, ::50] = -math.inf, -math.inf, math.nan
        scores = make.floats(values)

        def call() -> tuple[Tensor, ...]:
            ids, best = (output.cpu() for output in op(scores, 8))
            return best, values.gather(1, ids.long()), ids.sort().values.diff() > 0

        return call

    for vocabulary, k in ((50257, 8), (1003, 1), (1003, 200), (5, 5)):
        yield Case(f"{k}-of-{vocabulary}", TopK(), partial(distinct, vocabulary=vocabulary, k=k))
    yield Case("ties", TopK(), tied)
