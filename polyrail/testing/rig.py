"""The whole engine on a tiny model, with the means to steer and to watch it."""

import logging
import math
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from polyrail import EngineOptions, Request, SamplingParams
from polyrail.core.engine.loading import load_loop
from polyrail.core.engine.loop import EngineLoop
from polyrail.ops import dtype_name
from polyrail.testing.check import Trial
from polyrail.testing.reference import ReferenceModel
from polyrail.testing.tiny import VOCABULARY, write_checkpoint

LONG = 300
"""Enough keys for attention kernels to split them."""
MOST_SEQUENCES = 8
STALE = 9.0
"""Fills the cache before a run, or an earlier run's values could stand in for a missing write."""

Job = tuple[int, SamplingParams]
"""A request, whose prompt is that many random tokens."""


class Rig:
    def __init__(self, loop: EngineLoop, reference: ReferenceModel) -> None:
        self.loop, self.runner, self.reference = loop, loop.executor.runner, reference
        self.block_size = self.runner.block_size
        self._recorder = self.runner.graphs.recorder

    def run(self, jobs: list[Job], capture: bool = False) -> list[Request]:
        loop = self.loop
        self.runner.graphs.recorder = self._recorder if capture else None
        with torch.inference_mode():
            for cache in self.runner.cache.tensors.values():
                cache.fill_(STALE)
        requests = [loop.prepare(_prompt(length), params) for length, params in jobs]
        for request in requests:
            loop.submit(request)
        while loop.busy:
            loop.step()
        for request in requests:
            request.result()  # raises if it has failed
        return requests

    def distributions(self, jobs: list[Job], capture: bool = False) -> tuple[list[Request], Tensor]:
        """Runs on random tokens. Also gives the log-probabilities before each, output by output."""
        # At this temperature a near-tie in the logits cannot send two runs down different paths.
        fields: dict[str, Any] = {"temperature": 1e6, "seed": 0, "logprobs": VOCABULARY}
        requests = self.run(
            [(length, replace(params, **fields)) for length, params in jobs], capture
        )
        rows = [row for one in requests for choice in one.choices for row in choice.top_logprobs]
        values = [[row.get(token, math.nan) for token in range(VOCABULARY)] for row in rows]
        return requests, torch.tensor(values)


@contextmanager
def open_rig(trial: Trial, family: str, quantization: str | None = None) -> Iterator[Rig]:
    context = LONG + 4 * trial.block_size + 64
    options = EngineOptions(
        device=trial.device.name,
        dtype=dtype_name(trial.dtype),
        quantization=quantization,
        ops=trial.options.ops,
        threads=trial.options.threads,
        device_ids=trial.options.device_ids,
        block_size=trial.block_size,
        num_blocks=MOST_SEQUENCES * math.ceil(context / trial.block_size),
        max_batch_size=MOST_SEQUENCES,
        max_batch_tokens=MOST_SEQUENCES * context,
        prefix_caching=False,
        check_kernels=False,  # a faulty kernel must be reported here, not replaced
        warm_up=False,
    )
    with TemporaryDirectory() as folder, _without_warnings():
        write_checkpoint(Path(folder), family, trial.dtype, context, quantization)
        with closing(load_loop(folder, options)) as loop:
            yield Rig(loop, ReferenceModel(Path(folder)))


def _prompt(length: int) -> list[int]:
    return random.Random(length).choices(range(VOCABULARY), k=length)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Every load would tell of the same fallbacks again."""
    logger = logging.getLogger("polyrail")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
