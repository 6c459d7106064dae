"""The device's part of embedding and reranking: one vector or score for each text of a step."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from polyrail.core.execution.model_runner import ModelRunner
from polyrail.core.execution.records import ModelInput, OutputFuture
from polyrail.models.decoder import Encoder


def _weighted_mean(rows: Tensor, first_position: int) -> Tensor:
    first, count = first_position + 1, len(rows)
    weights = torch.arange(first, first + count, dtype=rows.dtype, device=rows.device)
    return (rows * weights[:, None]).sum(0) / (count * (2 * first + count - 1) / 2)


POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.amax(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
}


def with_pooled(
    sampled: OutputFuture, runner: ModelRunner, step: ModelInput, hidden: Tensor
) -> OutputFuture:
    """Adds the step's embeddings or scores to what the sampler has made of it."""
    assert runner.pooling is not None
    # Each text is reduced by itself, so that the order of its sums cannot depend on the batch.
    vectors = [
        POOLINGS[mode](hidden[start:end].float(), first_position)
        for start, end, first_position in step.pooled_rows
        for mode in runner.pooling.modes
    ]
    pooled = torch.stack(vectors).view(len(step.pooled_rows), -1)
    if isinstance(runner.model, Encoder) and runner.model.classifier is not None:
        pooled = runner.model.classifier(pooled.to(hidden.dtype)).float()
    download = runner.device.download([pooled])
    return OutputFuture(lambda: replace(sampled.result(), pooled=download()[0]))
