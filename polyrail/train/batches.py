"""Which examples a step takes, and how they are packed into micro-batches."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from polyrail.models.batch import Batch, whole_sequences
from polyrail.models.decoder import Decoder
from polyrail.train.data.examples import Dataset, Example, Ids, Row

FILLER = Row(np.zeros(2, np.int32), np.ones(1, bool))
"""For a rank that has no example, but must join the others' collectives. Its loss is dropped."""


class BatchSampler:
    """The seed and a step's number decide its examples, whatever the ranks."""

    def __init__(self, data: Dataset, examples_per_step: int, seed: int) -> None:
        self._data, self._size, self._seed = data, examples_per_step, seed
        self.steps_per_epoch = math.ceil(len(data) / examples_per_step)
        self._shuffled: dict[int, Ids] = {}

    def examples(self, step: int) -> list[Example]:
        """Steps count from 1. An epoch's last may be short."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if epoch not in self._shuffled:
            # NumPy promises that the old generator's draws never change.
            generator = np.random.RandomState([self._seed, epoch])
            self._shuffled = {epoch: generator.permutation(len(self._data))}
        numbers = self._shuffled[epoch][place * self._size :][: self._size]
        return [self._data[number] for number in numbers.tolist()]


def pack_micro_batches(sizes: Sequence[int], ranks: int, least: int, room: int) -> list[list[int]]:
    """Indices of `sizes` in even bins: as many for each rank, and no fewer than `least`."""
    room, longest_first = max([room, *sizes]), sorted(range(len(sizes)), key=lambda at: -sizes[at])
    for each in count(max(least, math.ceil(sum(sizes) / room / ranks))):
        bins: list[list[int]] = [[] for _ in range(each * ranks)]
        loads = [(0, number) for number in range(len(bins))]
        for at in longest_first:
            load, emptiest = loads[0]
            bins[emptiest].append(at)
            heapq.heapreplace(loads, (load + sizes[at], emptiest))
        if max(loads)[0] <= room:
            break
    return bins


@dataclass
class MicroBatch:
    examples: list[Example]
    batch: Batch
    scored: Tensor
    """The tokens whose predictions count."""
    targets: Tensor
    """The id that follows each of those."""
    owners: Tensor
    """And the row that it is in."""

    @classmethod
    def of(cls, examples: list[Example], model: Decoder, on: torch.device) -> "MicroBatch":
        rows = [row for example in examples for row in example.rows] or [FILLER]
        layouts = (model.layout(row.ids.tolist(), {}) for row in rows)
        batch = whole_sequences([replace(one, tokens=one.tokens[:-1]) for one in layouts], on)
        scored = np.concatenate([row.scored for row in rows]).nonzero()[0]
        targets = np.concatenate([row.ids[1:] for row in rows])[scored]
        owners = np.repeat(range(len(rows)), [row.scored.sum() for row in rows])
        placed = (torch.from_numpy(one).to(on, torch.int64) for one in (scored, targets, owners))
        return cls(examples, batch, *placed)
