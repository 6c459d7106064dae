"""Where a model's parameters come from: a checkpoint, through the family's names, or chance."""

import re
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoint import Checkpoint
from polyrail.models.decoder import Decoder, WeightNames


class Weights(Protocol):
    def fill(self, name: str, target: Tensor) -> None:
        """Writes the parameter `name` into `target`."""


class RandomWeights:
    def __init__(self) -> None:
        # One drawn stretch is repeated: drawing billions of numbers would take minutes.
        self._stretch = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02

    def fill(self, name: str, target: Tensor) -> None:
        for piece in target.view(-1).split(len(self._stretch)):
            piece.copy_(self._stretch[: len(piece)])
        if name.endswith("norm.weight"):
            target += 1


@dataclass(frozen=True)
class Part:
    """One stored tensor, which fills `rows` rows of a parameter."""

    stored_name: str
    rows: int
    transposed: bool


class StoredWeights:
    """Checks, before any weight is read, that the checkpoint holds just what the model needs."""

    def __init__(self, model: Decoder, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._model = model
        self._stored = _by_bare_name(model.names, checkpoint)
        self._parts = {name: self._find(name, value) for name, value in model.named_parameters()}

        used = {part.stored_name for parts in self._parts.values() for part in parts}
        twins = _embedding_and_head(model.names)
        for bare, name in self._stored.items():
            if name not in used and bare not in twins and not name.endswith(model.names.ignored):
                raise ModelError(
                    f"The checkpoint holds a tensor {name}, which config.json has no place for. "
                    "Check that the two belong together, and that the model generates text."
                )

    def fill(self, name: str, target: Tensor) -> None:
        parts = self._parts[name]
        for part, rows in zip(parts, target.split([part.rows for part in parts]), strict=True):
            stored = self._checkpoint.read(part.stored_name)
            rows.copy_(stored.T if part.transposed else stored)

    def _find(self, name: str, parameter: Tensor) -> list[Part]:
        names = self._model.names
        path, _, kind = name.rpartition(".")
        pattern, numbers = re.sub(r"\b\d+\b", "{}", path), re.findall(r"\b\d+\b", path)
        is_tied_head = path == "head" and self._model.embedding is None
        if is_tied_head and _embedding_and_head(names)[1] not in self._stored:
            pattern = "embedding"
        sources = names.layers[pattern]
        if isinstance(sources, str):
            sizes = {sources: len(parameter)}
        else:
            splits = self._model.get_submodule(path).splits
            sizes = dict(zip(sources, splits, strict=True))  # type: ignore[arg-type]
        transposed = kind == "weight" and pattern in names.transposed
        return [
            self._part(
                f"{source.format(*numbers)}.{kind}", (rows, *parameter.shape[1:]), transposed
            )
            for source, rows in sizes.items()
        ]

    def _part(self, bare_name: str, shape: tuple[int, ...], transposed: bool) -> Part:
        if bare_name not in self._stored:
            raise ModelError(
                f"The checkpoint lacks the tensor {bare_name}. Download it again, or check that "
                "config.json belongs to these weights."
            )
        name = self._stored[bare_name]
        expected, found = shape[::-1] if transposed else shape, self._checkpoint.shapes[name]
        if found != expected:
            raise ModelError(
                f"The tensor {name} has the shape {list(found)}, but config.json implies "
                f"{list(expected)}. Check that the two belong together."
            )
        return Part(name, shape[0], transposed)


def stores_its_own_head(names: WeightNames, checkpoint: Checkpoint) -> bool:
    """A config may say "tied" over a head that was trained apart. The weights are believed."""
    stored = _by_bare_name(names, checkpoint)
    twins = [stored[name] for name in _embedding_and_head(names) if name in stored]
    return len(twins) == 2 and not torch.equal(*map(checkpoint.read, twins))


def _by_bare_name(names: WeightNames, checkpoint: Checkpoint) -> dict[str, str]:
    return {name.removeprefix(names.prefix): name for name in checkpoint.shapes}


def _embedding_and_head(names: WeightNames) -> tuple[str, str]:
    return f"{names.layers['embedding']}.weight", f"{names.layers['head']}.weight"
