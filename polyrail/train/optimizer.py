"""AdamW, with clipping and a schedule that depends only on the step's number."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from polyrail.train.parallel_context import ParallelContext
from polyrail.train.param_shards import ParamShard, SharedRows
from polyrail.train.settings import Settings

MOMENTS = ("exp_avg", "exp_avg_sq")


def learning_rate(step: int, steps: int, peak: float, settings: Settings) -> float:
    """Steps count from 1. Neither the first step nor the last gets a learning rate of 0."""
    warmup, floor = settings.warmup_steps, settings.min_learning_rate
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return floor + (peak - floor) * left[settings.lr_scheduler]


class Optimizer:
    def __init__(
        self, shards: list[ParamShard], ranks: ParallelContext, settings: Settings
    ) -> None:
        self._shards, self._max_grad_norm = shards, settings.max_grad_norm
        self._shared_rows = SharedRows(shards, ranks)
        parameters = [shard.parameter for shard in shards]
        groups = [
            {
                "params": [x for x in parameters if x.ndim > 1],
                "weight_decay": settings.weight_decay,
            },
            {"params": [x for x in parameters if x.ndim == 1], "weight_decay": 0},
        ]
        self._adam = torch.optim.AdamW(groups)
        for parameter in parameters:  # AdamW would do this lazily, too late to load a checkpoint.
            moments = {name: torch.zeros_like(parameter) for name in MOMENTS}
            self._adam.state[parameter] = {"step": torch.tensor(0.0), **moments}

    def tensors(self) -> Iterator[tuple[str, ParamShard, Tensor]]:
        """This rank's weights and moments, each with its name in a checkpoint."""
        for shard in self._shards:
            yield f"weight/{shard.name}", shard, shard.local()
            for name in MOMENTS:
                moment = self._adam.state[shard.parameter][name]
                yield f"{name}/{shard.name}", shard, shard.local(moment)

    def reduce_gradients(self) -> float:
        """Sums the gradients of rows that several ranks hold, and returns the global norm."""
        self._shared_rows.all_reduce_gradients()
        return self._shared_rows.gradient_norm()

    def update(self, step: int, rate: float, norm: float) -> None:
        for shard in self._shards:
            self._adam.state[shard.parameter]["step"].fill_(step - 1)
            if 0 < self._max_grad_norm < norm:
                shard.local(shard.parameter.grad).mul_(self._max_grad_norm / norm)
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()
        self.zero_grad()

    def zero_grad(self) -> None:
        self._adam.zero_grad()
