"""Which elements of each trained parameter a rank holds, and which other ranks hold them too.

Ranks overlap in several ways: a norm is whole on each tensor-parallel rank, a KV head may be on
a few, and a tied embedding is on a pipeline's first and last stage. One rule covers all these.
The ranks that hold an element sum their gradients for it. The lowest of them owns the element: it
alone counts it in the gradient norm and writes it to a checkpoint.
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
    """Consecutive rows of a shard that are also consecutive in the full matrix."""

    offset: torch.Size
    """Its first row and column in the full matrix."""
    rows: slice
    """Its rows in the local shard."""


@dataclass
class ParamShard:
    name: str
    parameter: nn.Parameter
    spec: ShardSpec
    owned: list[Piece] = field(default_factory=list)

    def local(self, like: Tensor | None = None) -> Tensor:
        """The local shard of the parameter, or of its gradient or moment `like`, as a matrix."""
        tensor = (self.parameter if like is None else like).detach()
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).view(self.spec.shape)

    def pieces(self, keep: Tensor | slice = slice(None)) -> list[Piece]:
        """Splits the local rows that `keep` selects into pieces."""
        rows = self.spec.row_numbers()
        kept = torch.arange(len(rows))[keep]
        breaks = ((rows[kept].diff() != 1) | (kept.diff() != 1)).nonzero().flatten() + 1
        runs = (
            range(int(run[0]), int(run[-1]) + 1) for run in kept.tensor_split(breaks) if len(run)
        )
        left = self.spec.columns.start
        return [Piece(torch.Size([int(rows[x[0]]), left]), slice(x.start, x.stop)) for x in runs]


def chunk_of(spec: ShardSpec, shard: int, shards: int) -> ShardSpec:
    """FSDP divides rows as `torch.chunk` does, so the last ranks may have fewer, or none."""
    size, top, runs = -(-spec.shape[0] // shards), 0, []
    for run in spec.rows:
        runs.append(run[max(shard * size - top, 0) : max((shard + 1) * size - top, 0)])
        top += len(run)
    return replace(spec, rows=tuple(filter(None, runs)) or (range(0),))


class SharedRows:
    """Reduces the gradients of rows that several ranks of one replica hold.

    FSDP has already reduced the gradients across replicas.
    """

    def __init__(self, shards: list[ParamShard], ranks: ParallelContext) -> None:
        self._shards, self._ranks = shards, ranks
        mine = {one.name: one for one in shards}
        specs: dict[tuple[str, int], dict[int, ShardSpec]] = defaultdict(dict)
        for rank, shard_specs in enumerate(
            ranks.all_gather_in_replica({x.name: x.spec for x in shards})
        ):
            for name, spec in shard_specs.items():
                specs[name, spec.columns.start][rank] = spec
        self._size = 0
        self._shared: list[tuple[ParamShard, Tensor, slice, Tensor]] = []
        """A shard, its shared rows, its span of the all-reduce buffer, and their rows there."""
        for (name, _), by_rank in specs.items():
            spec = next(iter(by_rank.values()))
            count = torch.zeros(spec.whole[0], dtype=torch.int64)
            for rank, theirs in by_rank.items():
                if rank == ranks.rank_in_replica:
                    mine[name].owned = mine[name].pieces(count[theirs.row_numbers()] == 0)
                count[theirs.row_numbers()] += 1
            is_shared = count > 1
            span = slice(self._size, self._size + int(is_shared.sum()) * len(spec.columns))
            self._size = span.stop
            if ranks.rank_in_replica in by_rank:
                rows = mine[name].spec.row_numbers()
                if len(local := is_shared[rows].nonzero().flatten()):
                    slots = is_shared.cumsum(0)[rows[local]] - 1
                    local, slots = local.to(ranks.torch_device), slots.to(ranks.torch_device)
                    self._shared.append((mine[name], local, span, slots))

    def all_reduce_gradients(self) -> None:
        for one in self._shards:
            if one.parameter.grad is None:  # Only another stage uses this tied weight.
                one.parameter.grad = torch.zeros_like(one.parameter)
        if not self._size:
            return
        buffer = torch.zeros(self._size, device=self._ranks.torch_device)
        views = [
            (one.local(one.parameter.grad), local, buffer[span].view(-1, one.spec.shape[1]), slots)
            for one, local, span, slots in self._shared
        ]
        for gradient, local, sums, slots in views:
            sums[slots] = gradient[local]
        self._ranks.all_reduce_in_replica(buffer)
        for gradient, local, sums, slots in views:
            gradient[local] = sums[slots]

    def gradient_norm(self) -> float:
        squares = torch.zeros((), device=self._ranks.torch_device)
        for one in self._shards:
            for piece in one.owned:
                # Row by row, since a float32 sum over millions of elements loses digits.
                squares += one.local(one.parameter.grad)[piece.rows].norm(dim=1).square().sum()
        return float(self._ranks.all_reduce_in_replica(squares).sqrt())


def whole_parameters(shards: list[ParamShard], ranks: ParallelContext) -> dict[str, Tensor]:
    """Every trained parameter by its name, gathered from the ranks of this replica."""
    mine = {one.name: one for one in shards}
    shapes = {one.name: (one.spec.whole, one.parameter.ndim) for one in shards}
    wholes = {}
    for theirs in ranks.all_gather_in_replica(shapes):
        shapes |= theirs
    for name, (shape, ndim) in sorted(shapes.items()):
        if ranks.replica_size == 1:
            whole = mine[name].local()
        else:
            whole = torch.zeros(shape, device=ranks.torch_device)
            for (top, left), rows in mine[name].owned if name in mine else ():
                piece = mine[name].local()[rows]
                whole[top : top + len(piece), left : left + piece.shape[1]] = piece
            ranks.all_reduce_in_replica(whole)
        wholes[name] = whole if ndim > 1 else whole.flatten()
    return wholes
