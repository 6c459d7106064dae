"""Launches a mixture of experts. Grids depend only on tensor shapes, never on the routing."""

from typing import NamedTuple

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels import packed_layout
from polyrail.devices.kernels.triton.kernel import (
    INT32_LIMIT,
    SMALLEST_TILE,
    Kernel,
    padded,
    tiles,
)
from polyrail.devices.kernels.triton.quantized import has_packed_math, layout
from polyrail.ops.experts import ExpertsBase

ROW_TILE = 1024


class ExpertWeights(NamedTuple):
    """The up or down matrices of all experts. Float weights have only `values`."""

    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    quantization: ops.Quantization | None = None


class GroupedExperts(Kernel, ExpertsBase):
    @property
    def stored_width(self) -> int:
        """The elements in a row of `up`."""
        return self.width

    def unsupported(self) -> str | None:
        size = self.experts * 2 * self.inner * self.stored_width
        if not self.wide_indices and size > INT32_LIMIT:
            return "this device's 32-bit indices cannot address a layer's experts"
        return super().unsupported()

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        shares = scores.new_empty(len(scores), self.chosen, dtype=torch.float32)
        ids = scores.new_empty(shares.shape, dtype=torch.int32)
        self.launch(
            "route",
            (len(scores),),
            *(scores, ids, shares, scores.stride(0)),
            experts=self.experts,
            chosen=self.chosen,
            renormalised=self.renormalised,
            tile_experts=padded(self.experts),
        )
        return shares, ids

    def mixture(self, x: Tensor, scores: Tensor, up: ExpertWeights, down: ExpertWeights) -> Tensor:
        shares, ids = self.route(scores)
        # A token chooses an expert at most once, so an expert's group has at most `len(x)` entries.
        groups, sizes = ids.new_empty(self.experts, len(x)), ids.new_empty(self.experts)
        self.launch(
            "group_by_expert",
            (self.experts,),
            *(ids, groups, sizes, ids.numel(), groups.stride(0)),
            tile=ROW_TILE,
        )
        inner = self._multiply(x, up, groups, sizes, gated=True)
        results = self._multiply(inner, down, groups, sizes, gated=False)
        out = x.new_empty(x.shape)
        self.launch(
            "mix",
            (len(x), tiles(self.width, ROW_TILE)),
            *(results, shares, out),
            chosen=self.chosen,
            width=self.width,
            tile=ROW_TILE,
        )
        return out

    def _multiply(
        self, x: Tensor, weights: ExpertWeights, groups: Tensor, sizes: Tensor, *, gated: bool
    ) -> Tensor:
        """Computes a row for each (token, expert) choice.

        If `gated`, `x` has a row for each token. Otherwise it has a row for each choice.
        """
        choices, width = groups.shape[1] * self.chosen, self.inner if gated else self.width
        # Exact float32 matmuls cannot use tensor cores and are unrolled into registers, so their
        # tiles are smaller.
        side = 32 if self.dtype == torch.float32 else 64
        tile_rows = side if choices > SMALLEST_TILE * self.experts else SMALLEST_TILE
        # Each group that is not empty may end in a tile that is not full.
        most_tiles = min(choices // tile_rows + self.experts, choices)
        out = x.new_empty(choices, width)
        self.launch(
            "multiply_groups",
            (most_tiles, tiles(width, side)),
            *(x, weights.values, weights.scales, weights.zeros, groups, sizes, out),
            *(x.stride(0), groups.stride(0)),
            experts=self.experts,
            choices_in_row=self.chosen if gated else 1,
            depth=x.shape[1],
            width=width,
            gate_kind=self.activation.kind if gated else None,
            **layout(weights.quantization),
            packed_math=has_packed_math(self, weights.quantization),
            tile_experts=padded(self.experts),
            tile_rows=tile_rows,
            tile_width=side,
            tile_depth=side,
            num_stages=2,
        )
        return out


class Experts(GroupedExperts, ops.Experts):
    def __call__(self, x: Tensor, scores: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return self.mixture(x, scores, ExpertWeights(up), ExpertWeights(down))


class QuantizedExperts(GroupedExperts, ops.QuantizedExperts):
    @property
    def stored_width(self) -> int:
        return packed_layout.words_in_row(self.up_quantization, self.width)

    def pack_weight(self, name: str, weight: ops.QuantizedWeight) -> ops.Packed:
        return packed_layout.pack(weight, self.up_quantization, self.dtype)

    def __call__(self, x: Tensor, scores: Tensor, up: ops.Packed, down: ops.Packed) -> Tensor:
        ups, downs = _stack(up, self.up_quantization), _stack(down, self.down_quantization)
        return self.mixture(x, scores, ups, downs)


def _stack(packed: ops.Packed, quantization: ops.Quantization) -> ExpertWeights:
    codes, scales, zeros, _ = packed_layout.PackedWeight.of(packed, quantization)
    return ExpertWeights(codes, scales, zeros, quantization)
