"""Divides a run of heads or of features among ranks."""

from itertools import pairwise


def divide(span: range, ranks: int, *units: int) -> list[range]:
    """A run for each rank, as even as whole units allow. None is empty, if `span` is long enough.

    With fewer units than ranks, each unit has ranks of its own, which divide it by the next unit.
    So a share is either whole units, or lies within one.
    """
    unit, *finer = units or (1,)
    starts = span[::unit]
    if len(starts) >= ranks:
        edges = [starts[len(starts) * rank // ranks] for rank in range(ranks)]
        return [range(*ends) for ends in pairwise([*edges, span.stop])]
    assert units, f"{len(span)} things cannot be divided among {ranks} ranks"
    crews = {range(start, min(start + unit, span.stop)): 1 for start in starts}
    for _ in range(ranks - len(crews)):
        crews[max(crews, key=lambda piece: len(piece) / crews[piece])] += 1
    return [share for piece, crew in crews.items() for share in divide(piece, crew, *finer)]
