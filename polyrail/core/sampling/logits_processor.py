"""Applies biases, bans, penalties and grammars to a batch of logits, on the device."""

import math

import numpy as np
import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.execution.buffers import GrowingBuffer, resolve_placeholders
from polyrail.core.execution.graphs import GraphCache
from polyrail.core.execution.records import PenaltyInput, SamplingInput


class LogitsProcessor:
    def __init__(self, registry: ops.OpRegistry, graphs: GraphCache) -> None:
        self._device = device = registry.device
        edit = registry.bind(ops.EditLogits())
        self._penalty_op = registry.bind(ops.ApplyPenalties())
        self._edit = graphs.replayed(edit, [edit])
        self._add_counts = graphs.replayed(self._penalty_op.add_counts, [self._penalty_op])
        self._penalize = graphs.replayed(self._penalty_op, [self._penalty_op])
        self._edit_places = GrowingBuffer(2, device, torch.int32)
        self._edits = GrowingBuffer(3, device, torch.float32)
        self._copies = GrowingBuffer(2, device, torch.int32)
        self._additions = GrowingBuffer(3, device, torch.int32)
        self._penalty_settings = GrowingBuffer(4, device, self._penalty_op.settings_dtype)
        self._counts: Tensor | None = None

    def __call__(self, logits: Tensor, step: SamplingInput, last_sampled: Tensor | None) -> Tensor:
        if step.edits:
            places = self._edit_places.upload_rows(step.edit_places)
            logits = self._edit(logits, places, self._edits.upload_rows(step.edits))
        if step.penalties:
            counts = self._update_counts(step.penalties, logits.shape[1], last_sampled)
            settings = self._penalty_settings.upload_rows(step.penalties.settings)
            logits = self._penalize(logits, counts, settings)
        if step.banned_masks:
            device = self._device
            staged = device.stage(torch.from_numpy(np.stack(list(step.banned_masks.values()))))
            banned = staged.to(device.torch_device, non_blocking=True)
            rows = device.upload(list(step.banned_masks), torch.int64)
            masked = logits.index_select(0, rows).masked_fill(banned, -math.inf)
            logits = logits.index_copy(0, rows, masked)
        return logits

    def _update_counts(
        self, step: PenaltyInput, vocab_size: int, last_sampled: Tensor | None
    ) -> Tensor:
        counts = self._counts
        if counts is None or len(counts) < step.num_slots:
            shape = 1 << (step.num_slots - 1).bit_length(), vocab_size
            grown = torch.empty(shape, dtype=torch.float32, device=self._device.torch_device)
            if counts is not None:
                grown[: len(counts)] = counts
            self._counts = counts = grown
        if step.copies:
            self._penalty_op.copy_counts(counts, self._copies.upload(step.copies))
        if step.additions:
            additions = self._additions.upload(step.additions)
            if last_sampled is not None:
                additions[:, 1] = resolve_placeholders(additions[:, 1], last_sampled)
            self._add_counts(counts, additions)
        return counts
