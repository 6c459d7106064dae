"""Puts a `ModelInput` on the device as the model's batch, always in the same buffers."""

from functools import partial

import torch
from torch import Tensor, nn

from polyrail.core.execution.buffers import BlockTableBuffer, Buffer
from polyrail.core.execution.graphs import Padding
from polyrail.core.execution.kv_cache import KVCache
from polyrail.core.execution.records import ModelInput
from polyrail.core.execution.state_cache import StateCache
from polyrail.devices import Device
from polyrail.models.batch import Batch
from polyrail.ops import AttentionMetadata
from polyrail.ops.recurrent import NO_STATE


class InputBuilder:
    def __init__(
        self,
        cache: KVCache,
        states: StateCache,
        device: Device,
        tokens: int,
        seqs: int,
        blocks: int,
    ) -> None:
        """The sizes are the most tokens and sequences in a step, and blocks in a block table."""
        self._cache, self._device, self._max_tokens = cache, device, tokens
        self._ids, self._positions = Buffer((tokens,), device), Buffer((tokens,), device)
        self._query_starts, self._seq_lens, self._prefix_lens, self._source_lens = (
            Buffer((seqs + 1,), device) for _ in range(4)
        )
        self._slots = [Buffer((tokens,), device) for _ in cache.groups]
        self._tables = [BlockTableBuffer((seqs, blocks), device) for _ in cache.groups]
        self._tensors: dict[nn.Module, Tensor] = {**cache.tensors, **states.tensors}
        self._state_sources, self._state_targets = (
            Buffer((seqs,), device),
            Buffer((tokens,), device),
        )
        self._features: dict[str, Buffer] = {}

    def build(self, step: ModelInput, padded_by: Padding) -> Batch:
        """A padding sequence is one token, in the cache's spare block."""
        num_extra_rows = padded_by.num_rows
        padding = num_extra_rows if padded_by.is_sequences else 0
        cache, zeros, ones = self._cache, [0] * num_extra_rows, [1] * padding
        size, spare = cache.block_size, cache.num_blocks
        spare_slots = [spare * size + extra % size for extra in range(padding)]
        tables = [
            buffer.update(group + [(spare,)] * padding)
            for buffer, group in zip(self._tables, step.block_tables, strict=True)
        ]
        slots = [
            buffer.upload(group + spare_slots)
            for buffer, group in zip(self._slots, step.slots, strict=False)
        ]
        num_tokens, seq_lens = len(step.token_ids), step.seq_lens + ones
        starts = [*step.query_starts, *range(num_tokens + 1, num_tokens + 1 + padding)]
        query_starts = self._query_starts.upload(starts)
        lengths = self._seq_lens.upload(seq_lens)
        metadata = AttentionMetadata(query_starts, lengths, starts, seq_lens, tables[0], slots[0])
        batch = Batch(
            self._ids.upload(step.token_ids + zeros),
            self._positions.upload(step.positions + zeros),
            metadata,
            self._tensors,
            {
                name: self._feature_buffer(name, dtype).upload(values + values[:1] * num_extra_rows)
                for name, (dtype, values) in step.token_features.items()
            },
            paging={layer: (tables[at], slots[at]) for layer, at in cache.group_of_layer.items()},
        )
        if step.state_sources and step.state_targets:
            metadata.state_sources = self._state_sources.upload(
                step.state_sources + [NO_STATE] * padding
            )
            metadata.state_targets = self._state_targets.upload(
                step.state_targets + [NO_STATE] * padding
            )
        if step.prefix_lens:
            metadata.prefixes = self._prefix_lens.upload(step.prefix_lens + [0] * padding)
        if step.source_lens:
            source_lens = step.source_lens + ones
            lengths = self._source_lens.upload(source_lens)
            batch.cross = AttentionMetadata(query_starts, lengths, starts, source_lens, tables[-1])
        return batch

    def build_sources(self, sources: ModelInput) -> Batch:
        """An encoder's batch. It is never captured, so it needs no persistent buffers."""
        upload = partial(self._device.upload, dtype=torch.int32)
        starts, lengths, (slots,) = sources.query_starts, sources.seq_lens, sources.slots
        metadata = AttentionMetadata(upload(starts), upload(lengths), starts, lengths)
        metadata.slots = upload(slots)
        ids, positions = upload(sources.token_ids), upload(sources.positions)
        return Batch(ids, positions, metadata, self._cache.tensors)

    def _feature_buffer(self, name: str, dtype: str) -> Buffer:
        if name not in self._features:
            self._features[name] = Buffer((self._max_tokens,), self._device, getattr(torch, dtype))
        return self._features[name]
