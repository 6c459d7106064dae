"""The record that every format's reader returns for a tensor, and lazy reading through mmap."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from polyrail.models.files import blaming, reading

DAMAGED = "is truncated or damaged"


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None if the stored type is one that model weights never have."""
    read: Callable[[], Tensor]
    """Returns a tensor that the caller may modify. Dropping the tensor frees its memory."""


def map_tensor(
    path: Path, start: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Maps the tensor that begins at byte `start`. The file stays open while the tensor lives."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    lead = start % mmap.ALLOCATIONGRANULARITY
    size = lead + count * dtype.itemsize
    # Each tensor has its own mapping, because a shared one keeps every page ever read resident.
    with blaming(path, DAMAGED), reading(path), path.open("rb") as file:
        if start % dtype.itemsize:  # Kernels need aligned values, so unaligned ones are copied.
            file.seek(start)
            pages, lead = mmap.mmap(-1, size - lead), 0
            if file.readinto(pages) < len(pages):
                raise EOFError("it ends inside a tensor")
        else:
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start - lead)
    return torch.frombuffer(pages, dtype=dtype, offset=lead).as_strided(shape, strides)
