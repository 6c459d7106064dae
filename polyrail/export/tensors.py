"""Undoes what a family does to a stored tensor as it becomes a parameter."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from polyrail.models.weight_names import Part

Tensors = Iterator[tuple[str, Tensor]]


def with_rows(parts: Iterable[Part]) -> Iterator[tuple[Part, slice]]:
    """Each part of a parameter, and the rows that it fills."""
    done = 0
    for part in parts:
        yield part, slice(done, done := done + part.shape[0])


def as_stored(part: Part, values: Tensor) -> Tensor:
    stored = (values.cpu() - _offset(part))[stored_order(part)]
    if part.stacked:
        return part.stacked.stack(stored)
    return stored.T if part.transposed else stored


def is_reversible(part: Part) -> bool:
    """Whether a family's conversion at most reorders rows or, for a vector, adds a constant."""
    if part.convert is None:
        return True
    rows, *columns = part.shape
    generator = torch.Generator().manual_seed(0)
    probe = torch.randint(-99, 99, (rows, *[2] * len(columns)), generator=generator).float()
    stored = (probe - (0 if columns else _offset(part)))[stored_order(part)]
    return torch.equal(part.convert(stored), probe)


def stored_order(part: Part) -> Tensor:
    """For each stored row, its index among the parameter's rows."""
    return _converted(part, torch.arange(part.shape[0]).float()).argsort()


def _offset(part: Part) -> float:
    return float(_converted(part, torch.zeros(part.shape[0]))[0])


def _converted(part: Part, column: Tensor) -> Tensor:
    shaped = column.view(-1, *[1] * (len(part.shape) - 1))
    return part.convert(shaped).flatten() if part.convert else column
