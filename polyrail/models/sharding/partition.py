"""Divides a range of heads or of features among ranks."""

from itertools import pairwise


def divide(span: range, ranks: int, *units: int) -> list[range]:
    """Returns a non-empty range for each rank, as even as whole units of `units[0]` allow.

    If there are fewer units than ranks, each unit gets some ranks, which divide it by the next
    size in `units`. A rank's range therefore consists of whole units, or lies within one.
    """
    unit, *finer = units or (1,)
    starts = span[::unit]
    if len(starts) >= ranks:
        edges = [starts[len(starts) * rank // ranks] for rank in range(ranks)]
        return [range(*ends) for ends in pairwise([*edges, span.stop])]
    assert units, f"{len(span)} things cannot be divided among {ranks} ranks"
    ranks_of = {range(start, min(start + unit, span.stop)): 1 for start in starts}
    for _ in range(ranks - len(ranks_of)):
        ranks_of[max(ranks_of, key=lambda piece: len(piece) / ranks_of[piece])] += 1
    return [shard for piece, count in ranks_of.items() for shard in divide(piece, count, *finer)]
