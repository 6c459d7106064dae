"""Turns a scheduled step into the model's batch, always in the same buffers."""

from itertools import accumulate

import torch
from torch import Tensor

from polyrail.core.buffers import Buffer
from polyrail.core.kv_cache import KvCache
from polyrail.core.sequence import Chunk, Group, Step
from polyrail.devices import Device
from polyrail.models.batch import Batch
from polyrail.ops import AttentionMetadata


class Staging:
    def __init__(
        self, tokens: int, sequences: int, sequence_blocks: int, cache: KvCache, device: Device
    ) -> None:
        self._cache, self._device, self._tokens = cache, device, tokens
        self._ids, self._positions, self._slots = (Buffer((tokens,), device) for _ in range(3))
        self._query_starts, self._lengths, self._prefixes, self._source_lengths = (
            Buffer((sequences + 1,), device) for _ in range(4)
        )
        self._blocks, self._source_blocks = (
            Buffer((sequences, sequence_blocks), device) for _ in range(2)
        )
        self._marks: dict[str, Buffer] = {}

    def batch(self, step: Step, padding: int = 0) -> Batch:
        """Each of the `padding` extra sequences is one token, in the cache's spare block."""
        size, spare, chunks = self._cache.block_size, self._cache.blocks, step.chunks
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for _, sequence, start, end in chunks:
            ids += sequence.tokens[start:end]
            positions += range(start, end)
            slots += self._slots_in(sequence.blocks, start, end)
        slots += [spare * size + extra % size for extra in range(padding)]
        zeros, ones, spares = [0] * padding, [1] * padding, [[spare]] * padding

        starts = [0, *accumulate([chunk.end - chunk.start for chunk in chunks] + ones)]
        lengths = [chunk.end for chunk in chunks] + ones
        rows = AttentionMetadata(
            query_starts=self._query_starts.holding(starts),
            lengths=self._lengths.holding(lengths),
            host_query_starts=starts,
            host_lengths=lengths,
            block_tables=self._blocks.holding_rows([c.sequence.blocks for c in chunks] + spares),
            slots=self._slots.holding(slots),
        )
        tokens = self._ids.holding(ids + zeros), self._positions.holding(positions + zeros)
        batch = Batch(*tokens, rows, self._cache.tensors, self._marks_of(chunks, padding))

        layouts = [chunk.group.layout for chunk in chunks]
        if self._cache.prefixed:
            rows.prefixes = self._prefixes.holding([one.bidirectional for one in layouts] + zeros)
        if layouts[0].source:
            lengths = [len(layout.source) for layout in layouts] + ones
            blocks = [chunk.group.cross_blocks for chunk in chunks] + spares
            batch.cross = AttentionMetadata(
                query_starts=rows.query_starts,
                lengths=self._source_lengths.holding(lengths),
                host_query_starts=starts,
                host_lengths=lengths,
                block_tables=self._source_blocks.holding_rows(blocks),
            )
        return batch

    def sources(self, groups: list[Group]) -> Batch:
        """An encoder's batch, with slots in the groups' cross blocks. It is never recorded."""
        lengths = [len(group.layout.source) for group in groups]
        starts = [0, *accumulate(lengths)]
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for group, length in zip(groups, lengths, strict=True):
            ids += group.layout.source
            positions += range(length)
            slots += self._slots_in(group.cross_blocks, 0, length)

        def placed(values: list[int]) -> Tensor:
            return self._device.upload(values, torch.int32)

        rows = AttentionMetadata(
            placed(starts), placed(lengths), starts, lengths, slots=placed(slots)
        )
        return Batch(placed(ids), placed(positions), rows, self._cache.tensors)

    def _slots_in(self, blocks: list[int], start: int, end: int) -> list[int]:
        size = self._cache.block_size
        return [blocks[place // size] * size + place % size for place in range(start, end)]

    def _marks_of(self, chunks: list[Chunk], padding: int) -> dict[str, Tensor]:
        marks = {}
        for name, mark in chunks[0].group.layout.marks.items():
            if name not in self._marks:
                self._marks[name] = Buffer((self._tokens,), self._device, mark.dtype)
            values: list[float] = []
            for group, _, start, end in chunks:
                values += map(group.layout.marks[name].at, range(start, end))
            marks[name] = self._marks[name].holding(values + values[:1] * padding)
        return marks
