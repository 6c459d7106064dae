"""Tensor-parallel layers: each holds a shard of a weight, and its ranks combine their results."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.layers.basic import Embedding, Experts, GroupedNorm, Layer, Linear, Scale


class Collective(Layer[ops.AllReduce | ops.AllGather]):
    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class Localize(Layer[ops.Localize]):
    """Turns token ids into rows of this rank's shard, and a mask of the ids that the shard has."""

    def __init__(self, local_ids: range) -> None:
        super().__init__(ops.Localize(start=local_ids.start, stop=local_ids.stop))

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.op(ids)


class VocabParallelLookup(nn.Module):
    """Each rank looks up the ids in its shard and zeroes the rest, and an all-reduce adds them."""

    def __init__(self, local_ids: range, peers: ops.Peers) -> None:
        super().__init__()
        self.localize, self.mask = Localize(local_ids), Scale()
        self.sum = Collective(ops.AllReduce(peers=peers))

    def forward(self, ids: Tensor, look_up: Callable[[Tensor], Tensor]) -> Tensor:
        rows, is_local = self.localize.forward(ids)
        return self.sum.forward(self.mask.forward(look_up(rows), is_local))


class ShardedLinear(Linear):
    """Row parallel if `after` is an all-reduce, and column parallel if it is an all-gather."""

    def __init__(self, shard: Linear, after: Collective, before: Collective | None = None) -> None:
        _take_over(self, shard)
        self.before, self.after = before, after

    def forward(self, x: Tensor) -> Tensor:
        return self.after.forward(super().forward(self.before.forward(x) if self.before else x))


class ShardedHead(ShardedLinear):
    def __init__(self, shard: Linear, after: Collective, lookup: VocabParallelLookup) -> None:
        super().__init__(shard, after)
        self.parallel_lookup = lookup

    def lookup(self, ids: Tensor) -> Tensor:
        return self.parallel_lookup.forward(ids, super().lookup)


class ShardedEmbedding(Embedding):
    def __init__(self, shard: Embedding, lookup: VocabParallelLookup) -> None:
        _take_over(self, shard)
        self.parallel_lookup = lookup

    def forward(self, ids: Tensor) -> Tensor:
        return self.parallel_lookup.forward(ids, super().forward)


class ShardedExperts(Experts):
    def __init__(self, shard: Experts, after: Collective) -> None:
        _take_over(self, shard)
        self.after = after

    def forward(self, x: Tensor, scores: Tensor, ids: Tensor | None = None) -> Tensor:
        return self.after.forward(super().forward(x, scores, ids))


class GatheredNorm(GroupedNorm):
    """A gated norm whose groups span ranks. Each rank normalises whole rows, and keeps its part."""

    def __init__(self, whole: GroupedNorm, gather: Collective, local: range) -> None:
        _take_over(self, whole)
        self.gather, self._local = gather, slice(local.start, local.stop)

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return super().forward(self.gather(x), self.gather(gate))[:, self._local]


def _take_over(successor: Layer[Any], layer: Layer[Any]) -> None:
    """Takes the layer's op and parameters. Wrapping the layer would change the weights' names."""
    vars(successor).update(vars(layer))
