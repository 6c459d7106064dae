"""Which examples a step takes, and how they are packed into micro-batches."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from polyrail.models.batch import Batch, SharedPrefixes, whole_sequences
from polyrail.models.decoder import Decoder
from polyrail.models.legacy_forward import may_assume_one_block_table
from polyrail.train.data.examples import Dataset, Example, Ids, Row

FILLER = Row(np.zeros(2, np.int32), np.ones(1, bool))
"""A dummy row for a rank that has no example but must join the collectives. It adds no loss."""


class BatchSampler:
    """A step's examples depend only on the seed and the step number, not on the layout."""

    def __init__(self, data: Dataset, examples_per_step: int, seed: int) -> None:
        self._data, self._size, self._seed = data, examples_per_step, seed
        self.steps_per_epoch = math.ceil(len(data) / examples_per_step)
        self._shuffled: dict[int, Ids] = {}

    def examples(self, step: int) -> list[Example]:
        """Steps count from 1. The last step of an epoch may have fewer examples."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if epoch not in self._shuffled:
            # NumPy promises that the output of its legacy generator never changes.
            generator = np.random.RandomState([self._seed, epoch])
            self._shuffled = {epoch: generator.permutation(len(self._data))}
        numbers = self._shuffled[epoch][index * self._size :][: self._size]
        return [self._data[number] for number in numbers.tolist()]


def pack_micro_batches(
    sizes: Sequence[int], ranks: int, min_per_rank: int, max_tokens: int
) -> list[list[int]]:
    """Packs the indices of `sizes` into evenly filled bins, the same number for each rank."""
    max_tokens = max([max_tokens, *sizes])
    longest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    for per_rank in count(max(min_per_rank, math.ceil(sum(sizes) / max_tokens / ranks))):
        bins: list[list[int]] = [[] for _ in range(per_rank * ranks)]
        loads = [(0, number) for number in range(len(bins))]
        for index in longest_first:
            load, emptiest = loads[0]
            bins[emptiest].append(index)
            heapq.heapreplace(loads, (load + sizes[index], emptiest))
        if max(loads)[0] <= max_tokens:
            break
    return bins


@dataclass
class MicroBatch:
    examples: list[Example]
    batch: Batch
    scored: Tensor
    """The positions of the tokens whose predictions enter the loss."""
    targets: Tensor
    """The next token id at each scored position."""
    owners: Tensor
    """The row of each scored position."""

    @classmethod
    def of(cls, examples: list[Example], model: Decoder, device: torch.device) -> "MicroBatch":
        rows = [row for example in examples for row in example.rows] or [FILLER]
        layouts = (model.layout(row.ids.tolist(), {}) for row in rows)
        batch = whole_sequences([replace(one, tokens=one.tokens[:-1]) for one in layouts], device)
        scored = np.concatenate([row.scored for row in rows]).nonzero()[0]
        targets = np.concatenate([row.ids[1:] for row in rows])[scored]
        owners = np.repeat(range(len(rows)), [row.scored.sum() for row in rows])
        has_prefixes = any(example.shared_prefix_len for example in examples)
        if has_prefixes and not may_assume_one_block_table(model):  # or a plugin may read `rows`
            scored = _share_prefixes(batch, examples)[scored]
        placed = (
            torch.from_numpy(one).to(device, torch.int64) for one in (scored, targets, owners)
        )
        return cls(examples, batch, *placed)


def _share_prefixes(batch: Batch, examples: list[Example]) -> Ids:
    """Drops the repeats of each shared prefix from the batch. Returns each token's new row."""
    firsts, starts = np.arange(len(batch.ids)), iter(batch.rows.host_query_starts)
    for example in examples:
        first, *others = (next(starts) for _ in example.rows)
        prefix = np.arange(example.shared_prefix_len)
        for start in others:
            firsts[start + prefix] = first + prefix
    # A token feature may depend on the length of its whole sequence, as in dynamic RoPE.
    if not all(torch.equal(feature[firsts], feature) for feature in batch.marks.values()):
        return np.arange(len(firsts))
    kept, sources = np.unique(firsts, return_inverse=True)
    query_starts, rows = kept.searchsorted(batch.rows.host_query_starts).tolist(), batch.rows
    attention = replace(
        rows,
        query_starts=rows.query_starts.new_tensor(query_starts),
        host_query_starts=query_starts,
    )
    indices = (torch.from_numpy(one).to(batch.ids.device) for one in (sources, kept))
    shared = SharedPrefixes(next(indices), next(indices), attention)
    batch.ids, batch.positions = batch.ids[shared.kept], batch.positions[shared.kept]
    batch.marks = {name: feature[shared.kept] for name, feature in batch.marks.items()}
    batch.shared_prefixes = shared
    return sources
