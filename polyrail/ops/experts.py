from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops.activation import Activation
from polyrail.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class ExpertsBase(Op):
    """A mixture of experts (MoE). Each token is routed to its `chosen` best gated MLPs."""

    # The reference reads the routing on the host to choose its shapes.
    capturable = False

    experts: int
    chosen: int
    width: int
    inner: int
    renormalised: bool
    """Whether the routing weights of the chosen experts are scaled to sum to one."""
    activation: Activation

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, experts] -> float32 routing weights and expert ids, each [tokens, chosen].

        The expert with the lower id wins a tie.
        """
        ids = scores.sort(dim=-1, descending=True, stable=True).indices[:, : self.chosen]
        shares = scores.float().softmax(-1).gather(1, ids)
        return shares / shares.sum(-1, keepdim=True) if self.renormalised else shares, ids

    def mix(
        self, x: Tensor, scores: Tensor, weights_of: Callable[[int], tuple[Tensor, Tensor]]
    ) -> Tensor:
        shares, ids = self.route(scores)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, ranks = torch.where(ids == expert)
            up, down = weights_of(expert)
            inner = functional.linear(x[tokens].to(up.dtype), up).to(x.dtype)
            y = functional.linear(self.activation(inner).to(down.dtype), down)
            out = out.index_add(0, tokens, y.float() * shares[tokens, ranks, None])
        return out.to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class Experts(ExpertsBase):
    """The MoE op for float weights. Before packing, the experts' matrices are stacked by rows.

    `up` is [experts * 2 * inner, width], with each expert's gate rows first. `down` is [experts *
    width, inner].
    """

    name = "experts"

    def __call__(self, x: Tensor, scores: Tensor, up: Tensor, down: Tensor) -> Tensor:
        """[tokens, width], [tokens, experts] -> [tokens, width]."""
        ups, downs = up.chunk(self.experts), down.chunk(self.experts)
        return self.mix(x, scores, lambda expert: (ups[expert], downs[expert]))
