"""Compares a device's sampling with the reference's, on the same logits."""

import torch
from torch import Tensor

from polyrail.core.execution.graphs import GraphCache
from polyrail.core.execution.model_runner import ModelRunner
from polyrail.core.execution.records import SamplingInput
from polyrail.core.sampling.sampler import Results, Sampler
from polyrail.testing.reference import HOST


class ComparingSampler(Sampler):
    """Both go on from the device's token, so one draw that differs does not spoil the rest."""

    def __init__(self, runner: ModelRunner, tolerance: float) -> None:
        super().__init__(runner.registry, runner.graphs)
        self._reference = Sampler(HOST.registry(torch.float32), GraphCache(runner.model, None))
        self._tolerance = tolerance
        self.agreements: list[bool] = []

    def sample(self, logits: Tensor, step: SamplingInput, drawn: Tensor | None) -> Results:
        if self.last_sampled is not None:
            self._reference.last_sampled = self.last_sampled.cpu()
        expected = self._reference.sample(logits.cpu(), step, None)
        results = super().sample(logits, step, drawn)
        agrees = results["token_ids"][0].cpu() == expected["token_ids"][0]
        if "logprobs" in results:
            ours, theirs = _reported_values(results), _reported_values(expected)
            agrees &= torch.isclose(ours, theirs, rtol=0, atol=self._tolerance).all(dim=1)
        self.agreements += agrees.tolist()
        return results


def _reported_values(results: Results) -> Tensor:
    chosen, _, top_values = results["logprobs"]
    return torch.cat([chosen[:, None], top_values], dim=1).cpu()
