import math
from collections.abc import Iterator
from functools import partial

import torch

from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.sampling import ApplyPenalties, Argmax, EditLogits, LogProbs, Sample


def cases() -> Iterator[Case]:
    def edit(op: EditLogits, make: Inputs) -> Call:
        places = [(row, token) for row in (0, 2) for token in range(0, 1003, 57)]
        edits = [(0.5, 1.3, 0), (0, 1, math.inf), (-2, 0.7, 1.5)] * (len(places) // 3)
        logits = make.activation(make.normal(3, 1003))
        return partial(op, logits, make.ints(places), make.floats(edits))

    def penalize(op: ApplyPenalties, make: Inputs) -> Call:
        logits = make.activation(make.normal(4, 1003))
        counts = torch.full((3, 1003), math.nan).to(make.device)
        seen = [(0, token, 1 + token % 2) for token in range(0, 1003, 3)] + [(0, 1002, 2)] * 5
        cleared, added = make.ints([(-1, 0), (-1, 1)]), make.ints(seen)
        forked, added_later = make.ints([(0, 2)]), make.ints([(2, 1, 2), (1, 4, 1)])
        rows = [(2, 1.3, 0.5, 0.1), (0, 1, -1, 0), (1, 0.7, 0, 0), (0, 1, 0, 0)]
        settings = torch.tensor(rows, dtype=op.settings_dtype).to(make.device)

        def call() -> torch.Tensor:
            op.copy_counts(counts, cleared)
            op.add_counts(counts, added)
            op.copy_counts(counts, forked)
            op.add_counts(counts, added_later)
            return op(logits, counts, settings)

        return call

    def draw(op: Sample, make: Inputs, settings: tuple[float, ...], vocabulary: int = 1003) -> Call:
        logits = make.normal(16, vocabulary) * 4
        logits[:, 1::7] = -math.inf
        rows = [(*settings, (row + 0.5) / 16) for row in range(16)]
        return partial(op, make.activation(logits), make.floats(rows))

    def edges(op: Sample, make: Inputs) -> Call:
        inf, nan, almost_one = math.inf, math.nan, 1 - 2**-24
        logits, settings = zip(
            ([1, 3, 3, 2, 0], (0, 0, 1, 0, 0.9)),
            ([1, 3, 3, 2, 0], (1, 1, 1, 0, 0.9)),
            ([-inf, 1, 2, 3, -inf], (1, 0, 1, 0, 0)),
            ([-inf, 1, 2, 3, -inf], (1, 0, 1, 0, almost_one)),
            ([1, 2, 5, 3, 4], (1e-30, 99, 1, 0, 0.5)),
            ([1, 2, 5, 3, 4], (9, 0, 0, 0, 0.9)),
            ([-inf] * 5, (1, 0, 1, 0, 0.5)),
            ([1, 2, nan, 3, 4], (0, 0, 1, 0, 0.5)),
            ([1, 2, inf, 3, 4], (1, 2, 0.5, 0, 0.5)),
            strict=True,
        )
        return partial(op, make.activation(torch.tensor(logits)), make.floats(settings))

    def argmax(op: Argmax, make: Inputs, vocabulary: int) -> Call:
        logits = make.normal(6, vocabulary).round()  # the first of many ties must win
        logits[1, -1], logits[2, 700], logits[3, 2], logits[4] = 9, math.nan, math.inf, -math.inf
        return partial(op, make.activation(logits))

    def log_probs(op: LogProbs, make: Inputs, k: int) -> Call:
        # Distinct in every dtype, since the order of ties is not part of the contract.
        logits = torch.tensor([make.permutation(251) for _ in range(3)]) / 16 - 8
        return partial(op, make.activation(logits), make.ints([0, 250, 77]), k)

    yield Case("penalties", EditLogits(), edit)
    yield Case("forked", ApplyPenalties(), penalize)
    for label, settings in {
        "greedy": (0, 0, 1, 0),
        "temperature": (0.7, 0, 1, 0),
        "top-k": (3, 5, 1, 0),
        "top-p": (1.5, 0, 0.6, 0),
        "min-p": (2, 0, 1, 0.2),
        "all-filters": (4, 40, 0.8, 0.1),
    }.items():
        yield Case(label, Sample(), partial(draw, settings=settings))
    yield Case("wide", Sample(), partial(draw, settings=(0.8, 50, 0.9, 0), vocabulary=151936))
    yield Case("edges", Sample(), edges)
    yield Case("edges", Argmax(), partial(argmax, vocabulary=1003))
    yield Case("wide", Argmax(), partial(argmax, vocabulary=151936))
    yield Case("chosen", LogProbs(), partial(log_probs, k=0))
    yield Case("top-20", LogProbs(), partial(log_probs, k=20))
