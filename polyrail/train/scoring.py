"""What a pass makes of the logits: a score for each row, or for each token."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from polyrail import ops
from polyrail.train.batches import MicroBatch
from polyrail.train.data.examples import Example


class Scoring(Protocol):
    def __call__(self, logits: Tensor, micro: MicroBatch) -> Tensor:
        """Takes the logits of the scored tokens, and returns every example's scores in turn."""

    def count(self, example: Example) -> int:
        """The number of scores that an example has."""


class RowScores:
    """The log-probability of each row's scored tokens together."""

    def __call__(self, logits: Tensor, micro: MicroBatch) -> Tensor:
        each = -functional.cross_entropy(logits.float(), micro.targets, reduction="none")
        return each.new_zeros(len(micro.batch.rows.lengths)).index_add(0, micro.owners, each)

    def count(self, example: Example) -> int:
        return len(example.rows)


class TokenScores:
    """Two log-probabilities of each token: as the engine reports it, and at the temperature."""

    def __init__(self, kernel: ops.LogProbs, temperature: float) -> None:
        self._kernel, self._temperature = kernel, temperature

    def __call__(self, logits: Tensor, micro: MicroBatch) -> Tensor:
        plain = tempered = _LogProbs.apply(self._kernel, logits, micro.targets)  # type: ignore[no-untyped-call]
        if self._temperature != 1:
            scaled = logits.float() / self._temperature
            tempered = _LogProbs.apply(self._kernel, scaled, micro.targets)  # type: ignore[no-untyped-call]
        return torch.stack([plain.detach(), tempered], dim=1).flatten()

    def count(self, example: Example) -> int:
        return 2 * sum(int(row.scored.sum()) for row in example.rows)

    @staticmethod
    def apart(scores: Tensor) -> tuple[Tensor, Tensor]:
        return scores[0::2], scores[1::2]


class _LogProbs(Function):
    """The sampler's own op. Its gradient takes one tensor of the logits' size, and not three."""

    @staticmethod
    def forward(ctx: Any, kernel: ops.LogProbs, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        return kernel(logits.detach(), targets.int(), 0)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        (logits, targets), column = ctx.saved_tensors, gradient[:, None]
        result = logits.float().softmax(-1).mul_(-column).scatter_add_(1, targets[:, None], column)
        return None, result.to(logits.dtype), None
