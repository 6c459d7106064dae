"""What the reader of each format gives for a tensor."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from polyrail.models.files import blaming, reading

DAMAGED = "is truncated or damaged"


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None for a type that no weight has."""
    read: Callable[[], Tensor]
    """Gives a tensor that the caller may edit, and whose memory goes when it does."""


def mapped(
    path: Path, start: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """The tensor whose values begin at the file's byte `start`. It keeps the file open."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    lead = start % mmap.ALLOCATIONGRANULARITY
    size = lead + count * dtype.itemsize
    # A mapping for each tensor: a shared one would keep every page that was ever read resident.
    with blaming(path, DAMAGED), reading(path), path.open("rb") as file:
        if start % dtype.itemsize:  # Not every format aligns its values, as kernels need.
            file.seek(start)
            pages, lead = mmap.mmap(-1, size - lead), 0
            if file.readinto(pages) < len(pages):
                raise EOFError("it ends inside a tensor")
        else:
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start - lead)
    return torch.frombuffer(pages, dtype=dtype, offset=lead).as_strided(shape, strides)
