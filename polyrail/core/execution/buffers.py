"""Persistent input buffers: written on the host and read on the device, at a fixed address.

A step's weights push the interpreter out of the CPU's caches, and a cold call into torch or numpy
then costs tens of microseconds. So these are filled with neither, and keep their views.
"""

import struct
from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from polyrail.devices import Device


class Buffer:
    """On a CPU, the host's copy and the device's are the same memory."""

    def __init__(
        self, shape: tuple[int, ...], device: Device, dtype: torch.dtype = torch.int32
    ) -> None:
        self._device = device
        self._host = torch.zeros(shape, dtype=dtype, device="cpu")
        on = device.torch_device  # Copying the zeros there would make the host wait.
        is_host = on == self._host.device
        self._on_device = self._host if is_host else torch.zeros(shape, dtype=dtype, device=on)
        self._view = self._on_device
        self._memory = self._host.view(-1).numpy().data
        self._width, self._num_rows = self._host.stride(0), shape[0]

    def upload(self, values: Iterable[float]) -> Tensor:
        """Takes whole rows, end to end, and returns them on the device without waiting."""
        num_rows = self._write(0, tuple(values)) // self._width
        if self._on_device is not self._host:
            staged = self._device.stage(self._host[:num_rows])
            self._on_device[:num_rows].copy_(staged, non_blocking=True)
        return self._first_rows(num_rows)

    def _write(self, start: int, values: Sequence[float]) -> int:
        memory = self._memory
        struct.pack_into(f"{len(values)}{memory.format}", memory, start * memory.itemsize, *values)
        return len(values)

    def _first_rows(self, num_rows: int) -> Tensor:
        if self._num_rows != num_rows:
            self._view, self._num_rows = self._on_device[:num_rows], num_rows
        return self._view


class BlockTableBuffer(Buffer):
    """Block tables, updated in place: a decoding sequence's row changes only once a block."""

    _tables: Sequence[Sequence[int]] = ()

    def update(self, tables: Sequence[Sequence[int]]) -> Tensor:
        """Entries past the end of a sequence's table are stale, but are valid block ids."""
        before, self._tables = self._tables, ()  # so that a failure here leaves nothing trusted
        pairs = enumerate(zip(tables, before, strict=False))
        changed = [row for row, (new, old) in pairs if new is not old and new != old]
        changed += range(len(before), len(tables))
        if changed:
            width = max(self._write(row * self._width, tables[row]) for row in changed)
            assert width <= self._width
            if self._on_device is not self._host:
                rows = self._device.upload(changed, torch.int64)
                staged = self._device.stage(torch.from_numpy(self._host.numpy()[changed, :width]))
                values = staged.to(self._device.torch_device, non_blocking=True)
                self._on_device[:, :width].index_copy_(0, rows, values)
        self._tables = tables
        return self._first_rows(len(tables))


class GrowingBuffer:
    """A buffer for any number of rows. It moves when it has to grow."""

    def __init__(self, columns: int, device: Device, dtype: torch.dtype) -> None:
        self._columns, self._device, self._dtype = columns, device, dtype
        self._capacity = 0
        self._rows: Sequence[Sequence[float]] | None = None

    def upload(self, values: Sequence[float]) -> Tensor:
        self._rows = None
        if len(values) > self._capacity * self._columns:
            capacity = 2 * len(values) // self._columns
            self._buffer = Buffer((capacity, self._columns), self._device, self._dtype)
            self._capacity = capacity  # only now, since the device may have run out of memory
        return self._buffer.upload(values)

    def upload_rows(self, rows: Sequence[Sequence[float]]) -> Tensor:
        """Settings seldom change from one step to the next, and then nothing is sent."""
        if rows != self._rows:
            self._tensor, self._rows = self.upload(tuple(chain.from_iterable(rows))), rows
        return self._tensor


def resolve_placeholders(ids: Tensor, sampled: Tensor) -> Tensor:
    """Replaces each placeholder with the previous step's token, without reading either."""
    tokens = sampled.index_select(0, (-1 - ids).clamp(min=0))
    # A row that gave `NO_TOKEN` is about to fail, and any valid id will do until then.
    return torch.where(ids < 0, tokens.clamp(min=0), ids)
