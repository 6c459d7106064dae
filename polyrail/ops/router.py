from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class Router(Op):
    """Chooses each token's experts and their routing weights.

    All its parameters and arithmetic are float32, because a small error picks another expert.
    """

    name = "router"

    width: int
    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalised: bool = True
    """Whether the chosen experts' scores are divided by their sum."""
    min_sum: float = 1e-20
    """The least that this sum counts as."""
    factor: float = 1
    """Multiplies the routing weights, after any renormalising."""
    groups: int = 1
    chosen_groups: int = 1
    """The experts form equal groups, and are chosen only from this many of the best groups."""
    group_rank_by: Literal[1, 2] = 2
    """A group is ranked by the sum of this many of its best scores."""

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        selection_bias: Tensor | None,
        expert_scales: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """[tokens, width] -> float32 routing weights and expert ids, each [tokens, chosen].

        Before packing, `weight` is [experts, width]. The others are [experts].
        """
        logits = functional.linear(
            x.float(), weight.float(), None if bias is None else bias.float()
        )
        return self.choose(logits, selection_bias, expert_scales)

    def choose(
        self, logits: Tensor, selection_bias: Tensor | None, expert_scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`selection_bias` is added to the scores to choose by, but never weighs an expert.

        The lower id wins a tie, among groups as among experts.
        """
        scores = logits.softmax(-1) if self.scoring == "softmax" else logits.sigmoid()
        ranked = scores if selection_bias is None else scores + selection_bias
        if self.chosen_groups < self.groups:
            by_group = ranked.unflatten(1, (self.groups, -1))
            best = _best(by_group.topk(self.group_rank_by).values.sum(-1), self.chosen_groups)
            closed = torch.full_like(by_group[..., 0], -torch.inf).scatter(1, best, 0)
            ranked = (by_group + closed[..., None]).flatten(1)
        elif selection_bias is None:
            ranked = logits  # They are in the same order, and have not been rounded into ties.
        ids = _best(ranked, self.chosen)
        shares = scores.gather(1, ids)
        if self.renormalised:
            shares = shares / shares.sum(-1, keepdim=True).clamp(min=self.min_sum)
        if expert_scales is not None:
            shares = shares * expert_scales[ids]
        return shares * self.factor, ids.int()


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=-1, descending=True, stable=True).indices[:, :count]
