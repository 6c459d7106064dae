"""Chooses the next token of many requests at once, each by its own settings."""

from hashlib import blake2b

import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.penalties import logit_edits
from polyrail.core.request import Choice
from polyrail.devices import Device

GREEDY = (0, 0, 1, 0, 0)


class Sampler:
    def __init__(self, registry: ops.OpRegistry, device: Device) -> None:
        self._upload = device.upload
        self._edit = registry.bind(ops.EditLogits())
        self._sample = registry.bind(ops.Sample())
        self._log_probs = registry.bind(ops.LogProbs())

    def choose(self, logits: Tensor, choices: list[Choice]) -> list[int]:
        """A token for each row, or `NO_TOKEN`. Choices that report log-probabilities get them."""
        settings = [_settings(choice, logits.shape[1]) for choice in choices]
        tokens = self._sample(self._edited(logits, choices), self._upload(settings, torch.float32))
        counts = [choice.params.logprobs for choice in choices]
        if all(count is None for count in counts):
            return tokens.tolist()

        most = max(count or 0 for count in counts)
        chosen, top_ids, top_values = self._log_probs(logits, tokens.clamp(min=0), most)
        # One table, so that the host waits for the device once. float32 holds any id exactly.
        columns = [tokens[:, None].float(), chosen[:, None], top_ids.float(), top_values]
        rows = torch.cat(columns, dim=1).tolist()
        for choice, count, (_, logprob, *top) in zip(choices, counts, rows, strict=True):
            if count is not None:
                choice.token_logprobs.append(logprob)
                choice.top_logprobs.append({int(top[i]): top[most + i] for i in range(count)})
        return [int(row[0]) for row in rows]

    def score(self, logits: Tensor, tokens: list[int]) -> list[float]:
        """The log-probability of one given token in each row."""
        chosen, _, _ = self._log_probs(logits, self._upload(tokens, torch.int32), 0)
        return chosen.tolist()

    def _edited(self, logits: Tensor, choices: list[Choice]) -> Tensor:
        edits = {
            (row, token): edit
            for row, choice in enumerate(choices)
            for token, edit in logit_edits(choice).items()
        }
        if not edits:
            return logits
        places = self._upload(list(edits), torch.int32)
        return self._edit(logits, places, self._upload(list(edits.values()), torch.float32))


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
