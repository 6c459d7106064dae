"""Chooses the next token of many requests at once, each by its own settings."""

from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.penalties import logit_edits
from polyrail.core.request import Choice

GREEDY = (0, 0, 1, 0, 0)


class Sampler:
    def __init__(self, registry: ops.OpRegistry) -> None:
        self._edit = registry.bind(ops.EditLogits())
        self._sample = registry.bind(ops.Sample())
        self._log_probs = registry.bind(ops.LogProbs())

    def choose(self, logits: Tensor, choices: list[Choice]) -> list[int]:
        """A token for each row, or `NO_TOKEN`. Choices that report log-probabilities get them."""
        settings = [_settings(choice, logits.shape[1]) for choice in choices]
        tokens = self._sample(self._edited(logits, choices), _floats(settings, logits))
        counts = [choice.params.logprobs for choice in choices]
        if wanted := [count for count in counts if count is not None]:
            results = self._log_probs(logits, tokens.clamp(min=0), max(wanted))
            rows = zip(choices, counts, *(result.tolist() for result in results), strict=True)
            for choice, count, chosen, top_ids, top_values in rows:
                if count is not None:
                    choice.token_logprobs.append(chosen)
                    choice.top_logprobs.append(dict(zip(top_ids[:count], top_values, strict=False)))
        return tokens.tolist()

    def score(self, logits: Tensor, tokens: list[int]) -> list[float]:
        """The log-probability of one given token in each row."""
        chosen, _, _ = self._log_probs(logits, _ints(tokens, logits), 0)
        return chosen.tolist()

    def _edited(self, logits: Tensor, choices: list[Choice]) -> Tensor:
        edits = {
            (row, token): edit
            for row, choice in enumerate(choices)
            for token, edit in logit_edits(choice).items()
        }
        if not edits:
            return logits
        return self._edit(logits, _ints(list(edits), logits), _floats(list(edits.values()), logits))


def _settings(choice: Choice, vocab_size: int) -> tuple[float, ...]:
    params = choice.params
    top_k = min(max(params.top_k or 0, 0), vocab_size)
    top_p = 1 if params.top_p is None else params.top_p
    # The filters keep ties, but a user who asks for the one best token means just one.
    if not params.temperature or top_k == 1 or top_p * vocab_size <= 1:
        return GREEDY
    draw = _uniform(params.seed or 0, choice.index, len(choice.generated))
    return params.temperature, top_k, top_p, params.min_p or 0, draw


def _uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) with no state behind it, so that nothing else can disturb a request."""
    bits = blake2b(f"{seed:x} {choice} {position}".encode(), digest_size=3).digest()
    return int.from_bytes(bits) / 2**24


def _floats(values: list[Any], beside: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=beside.device)


def _ints(values: list[Any], beside: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=beside.device)
