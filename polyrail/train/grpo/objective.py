"""The clipped objective of GRPO (Shao et al., 2024), as a mean over a step's answer tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polyrail import Output
from polyrail.train.data.examples import Example, Ids, Row
from polyrail.train.scoring import TokenScores

MOST_IMPORTANCE = 2
"""Importance weights are cut off here, which trades a little bias for far less variance."""
SPREAD_EPS = 1e-4


@dataclass(kw_only=True)
class Rollout(Example):
    """Some answers to one prompt. Each tensor has a value for each of their tokens, in turn."""

    advantages: Tensor
    sampled: Tensor
    """The log-probabilities that the engine reported."""
    reference: Tensor | None = None
    """Those of the model before training, at the temperature."""
    before: Tensor | None = None
    """The trainer's scores before the step's first update. That update's own pass gives them."""


def advantages_of(rewards: Sequence[float]) -> list[float]:
    values = np.array(rewards, np.float64)
    if np.ptp(values) == 0:  # Their mean may be rounded, which the division would magnify.
        return [0.0] * len(values)
    return list((values - values.mean()) / (values.std(ddof=1) + SPREAD_EPS))


def rollouts_of(
    prompt: Ids, answers: Sequence[Output], rewards: Sequence[float], most_tokens: int
) -> Iterator[Rollout]:
    """Divides a group among as few examples as fit micro-batches. Each holds the prompt once."""
    pending = list(zip(answers, advantages_of(rewards), strict=True))
    while pending:
        sizes = np.cumsum([len(answer.token_ids) for answer, _ in pending]) + len(prompt) - 1
        count = max(1, int((sizes <= most_tokens).sum()))
        taken, pending = pending[:count], pending[count:]
        sequences = (np.array([*prompt, *answer.token_ids], np.int32) for answer, _ in taken)
        yield Rollout(
            [Row(ids, np.arange(1, len(ids)) >= len(prompt)) for ids in sequences],
            shared_prefix_len=len(prompt) - 1,  # Every row needs an input token of its own.
            advantages=torch.tensor([float(x) for answer, x in taken for _ in answer.token_ids]),
            sampled=torch.tensor([x for answer, _ in taken for x in answer.token_logprobs or ()]),
        )


class Grpo:
    keeps_rows_together = True

    def __init__(self, clip_epsilon: float, kl_beta: float) -> None:
        self._epsilon, self._beta = clip_epsilon, kl_beta

    def sums(self, scores: Tensor, examples: list[Any]) -> dict[str, Tensor]:
        def joined(name: str) -> Tensor:
            return torch.cat([getattr(one, name) for one in examples]).to(scores.device)

        _, now = TokenScores.apart(scores)
        plain, before = TokenScores.apart(
            scores.detach() if examples[0].before is None else joined("before")
        )
        # It is exactly 1 where the trainer and the sampler agree.
        importance = (plain - joined("sampled")).exp().clamp(max=MOST_IMPORTANCE)
        ratio, advantages = (now - before).exp(), joined("advantages")
        clipped = ratio.clamp(1 - self._epsilon, 1 + self._epsilon)
        gain = importance * torch.minimum(ratio * advantages, clipped * advantages)
        sums = {"loss": -gain.sum(), "clipped": (clipped * advantages < ratio * advantages).sum()}
        if self._beta:
            log_ratio = joined("reference") - now
            sums["kl"] = (log_ratio.expm1() - log_ratio).sum()
            sums["loss"] = sums["loss"] + self._beta * sums["kl"]
        return sums

    def count(self, examples: list[Any]) -> int:
        return sum(len(one.sampled) for one in examples)
