"""Launches the two halves of a LoRA update, with a program for each token."""

from itertools import accumulate

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.triton.kernel import Kernel, tiles

TILE_RANKS, TILE = 16, 128


class SegmentedLora(Kernel, ops.SegmentedLora):
    def __call__(
        self, y: Tensor, x: Tensor, slots: Tensor, table: Tensor, weights: Tensor
    ) -> Tensor:
        tokens, parts = len(x), len(self.splits)
        low_rank = x.new_empty(tokens, parts * self.max_rank, dtype=torch.float32)
        out, adapters = y.new_empty(y.shape), (slots, table, weights, low_rank)
        sizes = {"inputs": self.in_features, "max_rank": self.max_rank}
        sizes |= {"tile_ranks": TILE_RANKS, "tile": TILE}
        grid = tokens, parts, tiles(self.max_rank, TILE_RANKS)
        self.launch("shrink", grid, x, *adapters, x.stride(0), **sizes)
        for part, (end, width) in enumerate(zip(accumulate(self.splits), self.splits, strict=True)):
            self.launch(
                "expand",
                (tokens, tiles(width, TILE)),
                *(y, *adapters, out, y.stride(0), out.stride(0)),
                part=part,
                parts=parts,
                start=end - width,
                width=width,
                **sizes,
            )
        return out
