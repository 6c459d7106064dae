"""Turns a scheduled step into the model's batch, always in the same buffers."""

import torch
from torch import Tensor

from polyrail.core.kv_cache import KvCache
from polyrail.core.sequence import Step
from polyrail.devices import Device
from polyrail.models.batch import Batch
from polyrail.ops import Rows


class Buffer:
    """Integers that are written on the host and read on the device. On a CPU the two are one."""

    def __init__(self, shape: tuple[int, ...], device: Device) -> None:
        self._device = device
        self._host = torch.zeros(shape, dtype=torch.int32, device="cpu")
        self._placed = self._host.to(device.torch_device)
        self.values = self._host.numpy()

    def send(self, *extent: int) -> Tensor:
        """Sends the corner that was written, without waiting, and gives its rows."""
        if self._placed is not self._host:
            corner = tuple(map(slice, extent))
            staged = self._device.stage(self._host[corner].contiguous())
            self._placed[corner].copy_(staged, non_blocking=True)
        return self._placed[: extent[0]]

    def holding(self, values: list[int]) -> Tensor:
        self.values[: len(values)] = values
        return self.send(len(values))


class Staging:
    def __init__(
        self, tokens: int, sequences: int, sequence_blocks: int, cache: KvCache, device: Device
    ) -> None:
        self._cache = cache
        self._ids, self._positions, self._slots = (Buffer((tokens,), device) for _ in range(3))
        self._query_starts, self._lengths = (Buffer((sequences + 1,), device) for _ in range(2))
        self._block_tables = Buffer((sequences, sequence_blocks), device)

    def batch(self, step: Step, padding: int = 0) -> Batch:
        """Each of the `padding` extra sequences is one token, in the cache's spare block."""
        size, spare = self._cache.block_size, self._cache.blocks
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts, lengths, widest = [0], [], 1
        for row, (_, sequence, start, end) in enumerate(step.chunks):
            blocks = sequence.blocks
            ids += sequence.tokens[start:end]
            positions += range(start, end)
            slots += [blocks[place // size] * size + place % size for place in range(start, end)]
            starts.append(len(ids))
            lengths.append(end)
            self._block_tables.values[row, : len(blocks)] = blocks
            widest = max(widest, len(blocks))
        for extra in range(padding):
            self._block_tables.values[len(lengths), 0] = spare
            ids.append(0)
            positions.append(0)
            slots.append(spare * size + extra % size)
            starts.append(len(ids))
            lengths.append(1)
        rows = Rows(
            query_starts=self._query_starts.holding(starts),
            lengths=self._lengths.holding(lengths),
            host_query_starts=starts,
            host_lengths=lengths,
            block_tables=self._block_tables.send(len(lengths), widest),
            slots=self._slots.holding(slots),
        )
        tokens = self._ids.holding(ids), self._positions.holding(positions)
        return Batch(*tokens, rows, self._cache.tensors)
