"""Runs texts through a model in float32, with only one of its blocks in memory at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from polyrail.evaluate.divergence import log_probabilities, scored_positions
from polyrail.models.batch import Batch, whole_sequences
from polyrail.models.families.llama import Llama
from polyrail.models.loading.weights import Weights


@dataclass
class WindowState:
    """One window on its way through the blocks."""

    batch: Batch
    stream: Tensor = field(init=False)
    angles: list[Tensor | None] = field(default_factory=list)
    """What the family gives each block."""

    def cross(self, block: nn.Module, index: int) -> None:
        branch, stream = block(self.stream, None, self.batch, self.angles[index])
        self.stream = stream + branch


class LayerwiseRunner:
    def __init__(self, model: Llama, weights: Weights, on: torch.device) -> None:
        self._model, self._weights, self._on = model, weights, on
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(on))

    def start(self, windows: list[list[int]]) -> list[WindowState]:
        """The family's own forward pass runs, with stand-ins that note what the blocks get."""
        model, blocks, stand_in = self._model, self._model.blocks, _StandIn()
        passages = [
            WindowState(whole_sequences([model.layout(ids, {})], self._on)) for ids in windows
        ]
        with self.loaded("head" if model.embedding is None else "embedding"), self.loaded("norm"):
            model.blocks = nn.ModuleList([stand_in] * len(blocks))
            try:
                for stand_in.window in passages:
                    model(stand_in.window.batch)
            finally:
                model.blocks = blocks
        return passages

    def finish(self, passages: list[WindowState]) -> list[Tensor]:
        """The predictions of passages that have crossed every block, as `compare` takes them."""
        model = self._model
        with self.loaded("head"), self.loaded("norm"):
            scored = (one.stream[scored_positions(len(one.stream))] for one in passages)
            return [log_probabilities(model.logits(model.norm.of(rows))) for rows in scored]

    @contextmanager
    def loaded(self, path: str) -> Iterator[nn.Module]:
        module = self._model.get_submodule(path)
        empty = dict(module.named_parameters())
        try:
            for name, parameter in empty.items():
                values = torch.empty(parameter.shape, device=self._on)
                self._weights.fill(f"{path}.{name}", values)
                _put(module, name, nn.Parameter(values, requires_grad=False))
            yield module
        finally:
            for name, parameter in empty.items():
                _put(module, name, parameter)


class _StandIn(nn.Module):
    window: WindowState

    def forward(
        self, x: Tensor, residual: None, batch: Batch, angles: Tensor | None
    ) -> tuple[Tensor, None]:
        self.window.stream = x
        self.window.angles.append(angles)
        return x, residual


def _put(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    path, _, kind = name.rpartition(".")
    setattr(module.get_submodule(path), kind, parameter)
