"""How far one model's predictions are from another's, on the kernels that would serve them."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polyrail import EngineOptions
from polyrail.core.engine.loading import load_loop
from polyrail.core.execution.flatten import flatten_step
from polyrail.core.execution.model_runner import ModelRunner
from polyrail.core.execution.records import MAX_SCORED_ROWS
from polyrail.core.scheduling import sequence
from polyrail.core.scheduling.cache_manager import CacheManager
from polyrail.core.scheduling.scheduler import Scheduler
from polyrail.errors import ModelError
from polyrail.models.decoder import EncoderDecoder

Windows = Sequence[list[int]]
"""Stretches of a text, as token ids. The first half of each is context, and the rest is scored."""


@dataclass(frozen=True)
class Divergence:
    mean_kl: float
    """In nats a token, from the original's distribution."""
    perplexity_ratio: float
    same_best: float
    """The share of tokens at which the two models' first choices agree."""
    tokens: int


@torch.inference_mode()
def predict(
    model: str, options: EngineOptions, windows: Windows, advance: Callable[[], None] = lambda: None
) -> list[Tensor]:
    """Each window's log-probabilities, [scored tokens, vocabulary]. The model is freed after."""
    longest = max(map(len, windows))
    room = replace(options, max_batch_tokens=longest, max_batch_size=1, max_model_len=longest)
    with closing(load_loop(model, room)) as loop:
        if isinstance(loop.executor.runner.model, EncoderDecoder):
            raise ModelError(f"{model} is an encoder-decoder, and cannot continue a plain text.")
        predictions = []
        for window in windows:
            predictions.append(_prediction(loop.executor.runner, window))
            advance()
    return predictions


def compare(original: Sequence[Tensor], other: Sequence[Tensor], windows: Windows) -> Divergence:
    totals, tokens = torch.zeros(3, dtype=torch.float64), 0
    for *pair, window in zip(original, other, windows, strict=True):
        # Normalising again cancels the first-order error of their 16-bit storage.
        p, q = (rows.float().log_softmax(dim=1) for rows in pair)
        actual = torch.tensor(window[-len(p) :])[:, None]
        kl = (p.exp() * (p - q)).sum()
        surprise = (p.gather(1, actual) - q.gather(1, actual)).sum()
        totals += torch.stack([kl, surprise, (p.argmax(1) == q.argmax(1)).sum()])
        tokens += len(p)
    mean_kl, log_ratio, same_best = (totals / tokens).tolist()
    return Divergence(mean_kl, math.exp(log_ratio), same_best, tokens)


def scored_positions(length: int) -> slice:
    """Those of a window whose next token is scored."""
    return slice(min(length // 2, length - 2), length - 1)


def log_probabilities(logits: Tensor) -> Tensor:
    """In float16, since a window's would otherwise take hundreds of megabytes."""
    return logits.float().log_softmax(dim=1).clamp(min=torch.finfo(torch.half).min).half().cpu()


def _prediction(runner: ModelRunner, window: list[int]) -> Tensor:
    """It runs the model itself, since the engine does not return whole distributions."""
    read, config = len(window) - 1, runner.cache_config
    scheduler = Scheduler(CacheManager(config, prefix_caching=False), 1, read)
    prompt = runner.model.layout(window[:read], {})
    scheduler.add(sequence.SequenceGroup([sequence.Sequence(window[:read])], prompt))
    hidden = runner.forward(flatten_step(scheduler.schedule(), config))
    scored = torch.arange(read)[scored_positions(len(window))].split(MAX_SCORED_ROWS)
    return torch.cat([log_probabilities(runner.logits(hidden, rows.tolist())) for rows in scored])
