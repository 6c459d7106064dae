"""The losses. Each is made from the log-probabilities of rows, summed over their scored tokens."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.train.data.examples import Example


class Objective(Protocol):
    keeps_rows_together: bool
    """Whether an example's rows must share a micro-batch, as when the loss compares them."""

    def sums(self, scores: Tensor, examples: list[Example]) -> dict[str, Tensor]:
        """`loss` and other metrics, summed over `examples`. `scores` are the `Scoring`'s."""

    def count(self, examples: list[Example]) -> int:
        """The number of tokens or examples by which the sums are divided to give means."""


class CrossEntropy:
    keeps_rows_together = False

    def sums(self, scores: Tensor, examples: list[Example]) -> dict[str, Tensor]:
        return {"loss": -scores.sum()}

    def count(self, examples: list[Example]) -> int:
        return sum(int(row.scored.sum()) for example in examples for row in example.rows)


class Dpo:
    """DPO, as in Rafailov et al. (2023), equation 7."""

    keeps_rows_together = True

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def sums(self, scores: Tensor, examples: list[Example]) -> dict[str, Tensor]:
        before = torch.tensor([one.reference_margin for one in examples], device=scores.device)
        rewards = self._beta * (margins(scores) - before)
        return {
            "loss": -functional.logsigmoid(rewards).sum(),
            "reward_margin": rewards.sum(),
            "reward_accuracy": (rewards > 0).sum(),
        }

    def count(self, examples: list[Example]) -> int:
        return len(examples)


def margins(scores: Tensor) -> Tensor:
    return scores[0::2] - scores[1::2]
