"""The Gram matrix of a layer's inputs, which is all that calibration keeps of them.

With `H` the sum of `x x^T` over the tokens, a row's error `e` costs `e^T H e` at the output. So
no candidate needs a forward pass.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

SHRINKAGE = 1.0
"""The diagonal grows by this times inputs / tokens, so that chance correlations are ignored."""
LEAST_DAMPING = 0.01
STRIP = 512
PRIOR_TOKENS = 16
"""Each input starts with this many typical values, since an expert may be given no token."""


@dataclass(frozen=True)
class Sensitivity:
    """`H[order][:, order] = factor @ factor.T`, with the inputs in order of rising power."""

    order: Tensor
    factor: Tensor

    @property
    def costs(self) -> Tensor:
        """For each input, the cost of a unit of error after weaker inputs have compensated."""
        return self.factor.diagonal().square()[self.order.argsort()]

    def divided(self, scales: Tensor) -> Self:
        """The sensitivity once the inputs have been divided by `scales`."""
        return type(self)(self.order, self.factor / scales[self.order, None])


class Gram:
    def __init__(self, inputs: int, on: torch.device) -> None:
        self.total = torch.zeros(inputs, inputs, device=on)
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        # It is symmetric, so little more than the lower half is computed.
        for start in range(0, x.shape[1], STRIP):
            end = start + STRIP
            self.total[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
        self.tokens += len(x)

    def sensitivity(self) -> Sensitivity:
        power, tokens = self.total.diagonal(), self.tokens + PRIOR_TOKENS
        typical = float(power.median()) or float(power.mean()) or 1.0
        damping = power * max(LEAST_DAMPING, SHRINKAGE * len(power) / tokens)
        damping += typical * max(LEAST_DAMPING, PRIOR_TOKENS / tokens)
        order = power.argsort(stable=True)
        damped = self.total.tril().add_(self.total.tril(-1).T)[order[:, None], order]
        damped.diagonal().add_(damping[order])
        # On the host, since not every vendor's torch can factorise.
        return Sensitivity(order, torch.linalg.cholesky(damped.cpu()).to(damped.device))
