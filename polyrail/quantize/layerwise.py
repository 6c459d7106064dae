"""Runs texts through a model in float32, with only one of its blocks in memory at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from polyrail.evaluate.divergence import log_probabilities, scored_positions
from polyrail.models import legacy_forward
from polyrail.models.batch import whole_sequences
from polyrail.models.decoder import BlockArguments, Decoder
from polyrail.models.loading.weights import Weights


@dataclass
class WindowState:
    """One window of text between two blocks."""

    hidden: Tensor
    """The residual stream, which is the next block's input."""
    arguments: BlockArguments


class LayerwiseRunner:
    def __init__(self, model: Decoder, weights: Weights, on: torch.device) -> None:
        self._model, self._weights, self._on = model, weights, on
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(on))

    def start(self, windows: list[list[int]]) -> list[WindowState]:
        """Runs the windows up to the first block."""
        is_tied = self._model.embedding is None
        with self._loaded_outside_blocks(without="embedding" if is_tied else "head"):
            return [self._start(ids) for ids in windows]

    def run_block(self, index: int, windows: list[WindowState]) -> None:
        """Advances the windows by one block, whose weights must be loaded."""
        for window in windows:
            state = self._model.forward_block_range(
                range(index, index + 1), (window.hidden, None), window.arguments
            )
            window.hidden = _residual_stream(*state)

    def finish(self, windows: list[WindowState]) -> list[Tensor]:
        """The log-probabilities of windows that have been through every block, for `compare`."""
        model = self._model
        with self._loaded_outside_blocks(without="embedding"):
            scored = (window.hidden[scored_positions(len(window.hidden))] for window in windows)
            hidden = (model.output_from_last_block(rows, None) for rows in scored)
            return [log_probabilities(model.logits(rows)) for rows in hidden]

    @contextmanager
    def loaded(self, path: str) -> Iterator[nn.Module]:
        """Gives the submodule at `path` its weights, and frees them afterwards."""
        module = self._model.get_submodule(path)
        empty = dict(module.named_parameters())
        try:
            for name, parameter in empty.items():
                values = torch.empty(parameter.shape, device=self._on)
                self._weights.fill(f"{path}.{name}", values)
                _set_parameter(module, name, nn.Parameter(values, requires_grad=False))
            yield module
        finally:
            for name, parameter in empty.items():
                _set_parameter(module, name, parameter)

    @contextmanager
    def _loaded_outside_blocks(self, without: str) -> Iterator[None]:
        """The embedding and the head are large, so the one that is not needed is left out."""
        with ExitStack() as stack:
            for name, _ in self._model.named_children():
                if name not in ("blocks", without):
                    stack.enter_context(self.loaded(name))
            yield

    def _start(self, ids: list[int]) -> WindowState:
        model = self._model
        batch = whole_sequences([model.layout(ids, {})], self._on)
        if legacy_forward.has_own_forward(model):
            state, arguments = legacy_forward.record_block_inputs(model, batch)
        else:
            state = model.input_to_first_block(model.embed(batch.ids), batch)
            arguments = model.arguments_for_blocks(batch)
        return WindowState(_residual_stream(*state), arguments)


def _residual_stream(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else residual + x


def _set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    path, _, kind = name.rpartition(".")
    setattr(module.get_submodule(path), kind, parameter)
