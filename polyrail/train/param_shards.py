"""Which elements of each trained parameter a rank holds, and which other ranks hold them too.

Ranks overlap in several ways: a norm is whole on each tensor-parallel rank, a KV head may be on
a few, and a tied embedding is on a pipeline's first and last stage. One rule serves them all.
Holders add up their gradients, and the first of them counts and saves the element.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from polyrail.models.shard_spec import ShardSpec
from polyrail.train.parallel_context import ParallelContext


class Piece(NamedTuple):
    offset: torch.Size
    """Its first row and column in the whole matrix."""
    rows: slice
    """Among those that are held."""


@dataclass
class ParamShard:
    name: str
    parameter: nn.Parameter
    cut: ShardSpec
    owned: list[Piece] = field(default_factory=list)

    def local(self, like: Tensor | None = None) -> Tensor:
        """The parameter's values that are here, or those of its gradient or moment, as a matrix."""
        tensor = (self.parameter if like is None else like).detach()
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).view(self.cut.shape)

    def pieces(self, keep: Tensor | slice = slice(None)) -> list[Piece]:
        """Of the rows that `keep` picks."""
        rows = self.cut.row_numbers()
        kept = torch.arange(len(rows))[keep]
        breaks = ((rows[kept].diff() != 1) | (kept.diff() != 1)).nonzero().flatten() + 1
        runs = (
            range(int(run[0]), int(run[-1]) + 1) for run in kept.tensor_split(breaks) if len(run)
        )
        left = self.cut.columns.start
        return [Piece(torch.Size([int(rows[x[0]]), left]), slice(x.start, x.stop)) for x in runs]


def chunk_of(cut: ShardSpec, shard: int, shards: int) -> ShardSpec:
    """FSDP divides rows as `torch.chunk` does, so the last ranks may have fewer, or none."""
    size, top, runs = -(-cut.shape[0] // shards), 0, []
    for run in cut.rows:
        runs.append(run[max(shard * size - top, 0) : max((shard + 1) * size - top, 0)])
        top += len(run)
    return replace(cut, rows=tuple(filter(None, runs)) or (range(0),))


class SharedRows:
    """Within a replica. FSDP has already made the replicas' gradients equal."""

    def __init__(self, shards: list[ParamShard], ranks: ParallelContext) -> None:
        self._shards, self._ranks = shards, ranks
        mine = {one.name: one for one in shards}
        holders: dict[tuple[str, int], dict[int, ShardSpec]] = defaultdict(dict)
        for rank, cuts in enumerate(ranks.all_gather_in_replica({x.name: x.cut for x in shards})):
            for name, cut in cuts.items():
                holders[name, cut.columns.start][rank] = cut
        self._size = 0
        self._shared: list[tuple[ParamShard, Tensor, slice, Tensor]] = []
        """Some of a holding's rows, a stretch of the buffer, and where they go in it."""
        for (name, _), by_rank in holders.items():
            cut = next(iter(by_rank.values()))
            count = torch.zeros(cut.whole[0], dtype=torch.int64)
            for rank, theirs in by_rank.items():
                if rank == ranks.rank_in_replica:
                    mine[name].owned = mine[name].pieces(count[theirs.row_numbers()] == 0)
                count[theirs.row_numbers()] += 1
            is_shared = count > 1
            stretch = slice(self._size, self._size + int(is_shared.sum()) * len(cut.columns))
            self._size = stretch.stop
            if ranks.rank_in_replica in by_rank:
                rows = mine[name].cut.row_numbers()
                if len(here := is_shared[rows].nonzero().flatten()):
                    there = is_shared.cumsum(0)[rows[here]] - 1
                    self._shared.append(
                        (
                            mine[name],
                            here.to(ranks.torch_device),
                            stretch,
                            there.to(ranks.torch_device),
                        )
                    )

    def all_reduce_gradients(self) -> None:
        for one in self._shards:
            if one.parameter.grad is None:  # another stage uses it
                one.parameter.grad = torch.zeros_like(one.parameter)
        if not self._size:
            return
        buffer = torch.zeros(self._size, device=self._ranks.torch_device)
        views = [
            (one.local(one.parameter.grad), here, buffer[stretch].view(-1, one.cut.shape[1]), there)
            for one, here, stretch, there in self._shared
        ]
        for gradient, here, sums, there in views:
            sums[there] = gradient[here]
        self._ranks.all_reduce_in_replica(buffer)
        for gradient, here, sums, there in views:
            gradient[here] = sums[there]

    def gradient_norm(self) -> float:
        squares = torch.zeros((), device=self._ranks.torch_device)
        for one in self._shards:
            for piece in one.owned:
                # Row by row, since a float32 sum over millions of elements loses digits.
                squares += one.local(one.parameter.grad)[piece.rows].norm(dim=1).square().sum()
        return float(self._ranks.all_reduce_in_replica(squares).sqrt())
