from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops.activation import Activation
from polyrail.ops.base import Op, extension
from polyrail.ops.router import Router


@dataclass(frozen=True, kw_only=True)
class ExpertsBase(Op):
    """A mixture of experts (MoE). Each token is routed to its `chosen` best MLPs."""

    # The reference reads the routing on the host to choose its shapes.
    capturable = False

    experts: int
    chosen: int
    width: int
    inner: int
    renormalised: bool
    """Whether the routing weights of the chosen experts are scaled to sum to one."""
    activation: Activation
    """It is gated, unless the op is `routed_outside`."""
    routed_outside: bool = extension(False)
    """Whether a `Router` chooses the experts. The op is then called through `apply`."""
    biased: bool = extension(False)
    """Whether `apply` is given biases."""

    @property
    def up_rows(self) -> int:
        """The rows of one expert's part of `up`."""
        return 2 * self.inner if self.activation.gated else self.inner

    @property
    def _router(self) -> Router:
        """The rule of `route` as a `Router`, so that one routing kernel can serve both ops."""
        return Router(
            width=self.width,
            experts=self.experts,
            chosen=self.chosen,
            renormalised=self.renormalised,
        )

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
        return self._mix(x, *self.route(scores), weights_of, None, None)

    def apply(
        self,
        x: Tensor,
        shares: Tensor,
        ids: Tensor,
        up: Any,
        down: Any,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        """Takes a `Router`'s result. A bias has a value for each row of its stacked matrix."""
        return self._mix(x, shares, ids, self._weights_of(up, down), up_bias, down_bias)

    def _weights_of(self, up: Any, down: Any) -> Callable[[int], tuple[Tensor, Tensor]]:
        """Returns what gives one expert's two matrices as floats."""
        raise NotImplementedError

    def _mix(
        self,
        x: Tensor,
        shares: Tensor,
        ids: Tensor,
        weights_of: Callable[[int], tuple[Tensor, Tensor]],
        up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> Tensor:
        def project(rows: Tensor, weight: Tensor, biases: Tensor | None, expert: int) -> Tensor:
            bias = (
                None if biases is None else biases.view(self.experts, -1)[expert].to(weight.dtype)
            )
            return functional.linear(rows.to(weight.dtype), weight, bias)

        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, ranks = torch.where(ids == expert)
            up, down = weights_of(expert)
            inner = project(x[tokens], up, up_bias, expert).to(x.dtype)
            y = project(self.activation(inner), down, down_bias, expert)
            out = out.index_add(0, tokens, y.float() * shares[tokens, ranks, None])
        return out.to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class Experts(ExpertsBase):
    """The MoE op for float weights. Before packing, the experts' matrices are stacked by rows.

    `up` is [experts * up_rows, width], with each expert's gate rows first. `down` is [experts *
    width, inner].
    """

    name = "experts"

    def __call__(self, x: Tensor, scores: Tensor, up: Tensor, down: Tensor) -> Tensor:
        """[tokens, width], [tokens, experts] -> [tokens, width]."""
        return self.mix(x, scores, self._weights_of(up, down))

    def _weights_of(self, up: Tensor, down: Tensor) -> Callable[[int], tuple[Tensor, Tensor]]:
        ups, downs = up.chunk(self.experts), down.chunk(self.experts)
        return lambda expert: (ups[expert], downs[expert])
