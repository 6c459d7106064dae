"""Describes the shard of a parameter that one rank holds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class ShardSpec:
    """Some ranges of a matrix's rows, and one range of its columns. A vector is one column."""

    whole: tuple[int, int]
    """The shape of the unsharded matrix."""
    rows: tuple[range, ...]
    columns: range

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> Self:
        rows, columns = shape[0], math.prod(shape[1:])
        return cls((rows, columns), (range(rows),), range(columns))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(map(len, self.rows)), len(self.columns)])

    def row_numbers(self) -> Tensor:
        return torch.cat([torch.arange(run.start, run.stop) for run in self.rows])

    def among(self, heights: Iterable[int]) -> Iterator[Self]:
        """Splits the shard of a fused matrix into a shard of each of the stacked matrices."""
        top = 0
        for height in heights:
            runs = (range(max(x.start - top, 0), min(x.stop - top, height)) for x in self.rows)
            yield replace(self, whole=(height, self.whole[1]), rows=tuple(filter(None, runs)))
            top += height

    def widened(self, rows: int, columns: int) -> Self:
        """Grows the shard to whole tiles of `rows` by `columns`, and sorts its row ranges."""
        runs = (_widened(run, rows, self.whole[0]) for run in sorted(self.rows, key=lambda x: x[0]))
        span = _widened(self.columns, columns, self.whole[1])
        return replace(self, rows=merge_ranges(runs), columns=span)

    def runs_of(self, matrix: Tensor, rows: int = 1, columns: int = 1) -> list[Tensor]:
        """A view for each row range. An element of `matrix` covers `rows` by `columns` weights."""
        return [matrix[_tiles(run, rows), _tiles(self.columns, columns)] for run in self.rows]

    def of(self, matrix: Tensor, rows: int = 1, columns: int = 1) -> Tensor:
        runs = self.runs_of(matrix, rows, columns)
        return torch.cat(runs) if len(runs) > 1 else runs[0]


def merge_ranges(runs: Iterable[range]) -> tuple[range, ...]:
    """Merges consecutive ranges that touch or overlap."""
    merged: list[range] = []
    for run in runs:
        if merged and merged[-1].start <= run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        else:
            merged.append(run)
    return tuple(merged)


def _tiles(span: range, size: int) -> slice:
    return slice(span.start // size, -(-span.stop // size))


def _widened(span: range, size: int, end: int) -> range:
    tiles = _tiles(span, size)
    return range(tiles.start * size, min(tiles.stop * size, end))
