"""Samplers that keep a near-tie in the logits from sending two runs down different paths."""

import math
import random
from collections import defaultdict
from copy import deepcopy

import torch
from torch import Tensor

from polyrail.core.request import Choice
from polyrail.core.runner import Runner
from polyrail.core.sampler import Sampler
from polyrail.testing.reference import HOST


class Forcing(Sampler):
    """Gives tokens that do not depend on the logits, and keeps each distribution."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.registry, runner.device)
        self.log_probs: dict[Choice, list[Tensor]] = defaultdict(list)

    def choose(self, logits: Tensor, choices: list[Choice]) -> list[int]:
        for choice, row in zip(choices, logits.cpu().float().log_softmax(-1), strict=True):
            self.log_probs[choice].append(row)
        seeds = (f"{choice.index} {choice.sequence.tokens}" for choice in choices)
        return [random.Random(seed).randrange(logits.shape[1]) for seed in seeds]


class Shadowed(Sampler):
    """Samples on the device, and notes whether the reference agrees, given the same logits."""

    def __init__(self, runner: Runner, tolerance: float) -> None:
        super().__init__(runner.registry, runner.device)
        self._reference = Sampler(HOST.registry(torch.float32), HOST)
        self._tolerance = tolerance
        self.agreements: list[bool] = []

    def choose(self, logits: Tensor, choices: list[Choice]) -> list[int]:
        twins = deepcopy(choices)
        expected = self._reference.choose(logits.cpu(), twins)
        tokens = super().choose(logits, choices)
        for token, its_twin, choice, twin in zip(tokens, expected, choices, twins, strict=True):
            reported = zip(_last_reported(choice), _last_reported(twin), strict=True)
            close = all(math.isclose(*pair, abs_tol=self._tolerance) for pair in reported)
            self.agreements.append(token == its_twin and close)
        return tokens


def _last_reported(choice: Choice) -> list[float]:
    if choice.params.logprobs is None:
        return []
    return [choice.token_logprobs[-1], *choice.top_logprobs[-1].values()]
