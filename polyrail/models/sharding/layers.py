"""Layers that hold a share of their weights, and give the whole result with their peers' help."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.layers.basic import Embedding, Experts, Layer, Linear, Scale


class Collective(Layer[ops.AllReduce | ops.AllGather]):
    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class Localize(Layer[ops.Localize]):
    def __init__(self, held: range) -> None:
        super().__init__(ops.Localize(start=held.start, stop=held.stop))

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.op(ids)


class ShardedLookup(nn.Module):
    """Each rank looks up the ids that it holds, and adds zeros for the others."""

    def __init__(self, held: range, peers: ops.Peers) -> None:
        super().__init__()
        self.localize, self.mask = Localize(held), Scale()
        self.sum = Collective(ops.AllReduce(peers=peers))

    def forward(self, ids: Tensor, look_up: Callable[[Tensor], Tensor]) -> Tensor:
        rows, is_held = self.localize.forward(ids)
        return self.sum.forward(self.mask.forward(look_up(rows), is_held))


class ShardedLinear(Linear):
    def __init__(self, share: Linear, after: Collective, before: Collective | None = None) -> None:
        _take_over(self, share)
        self.before, self.after = before, after

    def forward(self, x: Tensor) -> Tensor:
        return self.after.forward(super().forward(self.before.forward(x) if self.before else x))


class ShardedHead(ShardedLinear):
    def __init__(self, share: Linear, after: Collective, shared: ShardedLookup) -> None:
        super().__init__(share, after)
        self.shared = shared

    def lookup(self, ids: Tensor) -> Tensor:
        return self.shared.forward(ids, super().lookup)


class ShardedEmbedding(Embedding):
    def __init__(self, share: Embedding, shared: ShardedLookup) -> None:
        _take_over(self, share)
        self.shared = shared

    def forward(self, ids: Tensor) -> Tensor:
        return self.shared.forward(ids, super().forward)


class ShardedExperts(Experts):
    def __init__(self, share: Experts, after: Collective) -> None:
        _take_over(self, share)
        self.after = after

    def forward(self, x: Tensor, scores: Tensor) -> Tensor:
        return self.after.forward(super().forward(x, scores))


def _take_over(successor: Layer[Any], layer: Layer[Any]) -> None:
    """Wrapping the layer instead would change the names under which its weights are found."""
    vars(successor).update(vars(layer))
