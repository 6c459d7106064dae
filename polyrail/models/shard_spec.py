"""The part of a parameter that one rank holds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class ShardSpec:
    """Some runs of a matrix's rows, in one run of its columns. A vector is a single column."""

    whole: tuple[int, int]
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
        """Its part of each of the matrices that make the whole, one under another."""
        top = 0
        for height in heights:
            runs = (range(max(x.start - top, 0), min(x.stop - top, height)) for x in self.rows)
            yield replace(self, whole=(height, self.whole[1]), rows=tuple(filter(None, runs)))
            top += height

    def widened(self, rows: int, columns: int) -> Self:
        """The tiles of that size that it touches, in the order in which they are stored."""
        runs = (_widened(run, rows, self.whole[0]) for run in sorted(self.rows, key=lambda x: x[0]))
        span = _widened(self.columns, columns, self.whole[1])
        return replace(self, rows=merge_ranges(runs), columns=span)

    def runs_of(self, matrix: Tensor, rows: int = 1, columns: int = 1) -> list[Tensor]:
        """Views of a matrix in which each element stands for a tile of that size."""
        return [matrix[_tiles(run, rows), _tiles(self.columns, columns)] for run in self.rows]

    def of(self, matrix: Tensor, rows: int = 1, columns: int = 1) -> Tensor:
        runs = self.runs_of(matrix, rows, columns)
        return torch.cat(runs) if len(runs) > 1 else runs[0]


def merge_ranges(runs: Iterable[range]) -> tuple[range, ...]:
    """Makes one of the runs that meet or overlap."""
    longest: list[range] = []
    for run in runs:
        if longest and longest[-1].start <= run.start <= longest[-1].stop:
            longest[-1] = range(longest[-1].start, max(longest[-1].stop, run.stop))
        else:
            longest.append(run)
    return tuple(longest)


def _tiles(span: range, size: int) -> slice:
    return slice(span.start // size, -(-span.stop // size))


def _widened(span: range, size: int, end: int) -> range:
    tiles = _tiles(span, size)
    return range(tiles.start * size, min(tiles.stop * size, end))
