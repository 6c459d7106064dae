"""Turns a scheduled step into the model's batch, always in the same buffers."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from polyrail.core.sequence import Step
from polyrail.models.batch import Batch
from polyrail.ops import Rows


class Buffer:
    """Integers that are written on the host and read on the device. On a CPU the two are one."""

    def __init__(self, shape: tuple[int, ...], on: torch.device) -> None:
        self._host = torch.zeros(shape, dtype=torch.int32, device="cpu")
        self._placed = self._host.to(on)
        self.values = self._host.numpy()

    def send(self, rows: int) -> Tensor:
        placed = self._placed[:rows]
        return placed if self._placed is self._host else placed.copy_(self._host[:rows])

    def holding(self, values: list[int]) -> Tensor:
        self.values[: len(values)] = values
        return self.send(len(values))


class Staging:
    def __init__(
        self, tokens: int, sequences: int, sequence_blocks: int, block_size: int, on: torch.device
    ) -> None:
        self._block_size = block_size
        self._ids, self._positions, self._slots = (Buffer((tokens,), on) for _ in range(3))
        self._query_starts, self._lengths = (Buffer((sequences + 1,), on) for _ in range(2))
        self._block_tables = Buffer((sequences, sequence_blocks), on)

    def batch(self, step: Step, caches: Mapping[nn.Module, Tensor]) -> Batch:
        size = self._block_size
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts, lengths = [0], []
        for row, (_, sequence, start, end) in enumerate(step.chunks):
            blocks = sequence.blocks
            ids += sequence.tokens[start:end]
            positions += range(start, end)
            slots += [blocks[place // size] * size + place % size for place in range(start, end)]
            starts.append(len(ids))
            lengths.append(end)
            self._block_tables.values[row, : len(blocks)] = blocks
        rows = Rows(
            query_starts=self._query_starts.holding(starts),
            lengths=self._lengths.holding(lengths),
            host_query_starts=starts,
            host_lengths=lengths,
            block_tables=self._block_tables.send(len(lengths)),
            slots=self._slots.holding(slots),
        )
        return Batch(self._ids.holding(ids), self._positions.holding(positions), rows, caches)
