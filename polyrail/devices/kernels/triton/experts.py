"""Launches a mixture of experts. Grids depend only on tensor shapes, never on the routing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels import packed_layout
from polyrail.devices.kernels.triton import encodings
from polyrail.devices.kernels.triton.kernel import (
    INT32_LIMIT,
    SMALLEST_TILE,
    Kernel,
    padded,
    tiles,
)
from polyrail.devices.kernels.triton.quantized import has_packed_math
from polyrail.ops.experts import ExpertsBase

ROW_TILE = 1024


class ExpertWeights(NamedTuple):
    """The up or down matrices of all experts. Float weights have only `values`."""

    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    quantization: ops.Quantization | None = None


class Router(Kernel, ops.Router):
    """The vendor's library computes the logits."""

    def choose(
        self, logits: Tensor, selection_bias: Tensor | None, expert_scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return _route(self, self, logits, selection_bias, expert_scales)


def _route(
    kernel: Kernel, of: ops.Router, logits: Tensor, *vectors: Tensor | None
) -> tuple[Tensor, Tensor]:
    shares = logits.new_empty(len(logits), of.chosen, dtype=torch.float32)
    ids = logits.new_empty(shares.shape, dtype=torch.int32)
    kernel.launch(
        "route",
        (len(logits),),
        *(logits, *vectors, ids, shares, logits.stride(0)),
        experts=of.experts,
        chosen=of.chosen,
        sigmoid=of.scoring == "sigmoid",
        renormalised=of.renormalised,
        min_sum=of.min_sum,
        factor=float(of.factor),
        groups=of.groups,
        chosen_groups=of.chosen_groups,
        group_rank_by=of.group_rank_by,
        tile_experts=padded(of.experts),
    )
    return shares, ids


class GroupedExperts(Kernel, ExpertsBase):
    extensions = ("routed_outside", "biased", "variant", "encoding", "mixed")

    @property
    def stored_width(self) -> int:
        """The elements in a row of `up`."""
        return self.width

    def unsupported(self) -> str | None:
        size = self.experts * self.up_rows * self.stored_width
        if not self.wide_indices and size > INT32_LIMIT:
            return "this device's 32-bit indices cannot address a layer's experts"
        return super().unsupported()

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        return _route(self, self._router, scores, None, None)

    def stacks(self, up: Any, down: Any) -> tuple[ExpertWeights, ExpertWeights]:
        raise NotImplementedError

    def __call__(self, x: Tensor, scores: Tensor, up: Any, down: Any) -> Tensor:
        return self.apply(x, *self.route(scores), up, down)

    def apply(
        self,
        x: Tensor,
        shares: Tensor,
        ids: Tensor,
        up: Any,
        down: Any,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        up, down = self.stacks(up, down)
        # A token chooses an expert at most once, so an expert's group has at most `len(x)` entries.
        groups, sizes = ids.new_empty(self.experts, len(x)), ids.new_empty(self.experts)
        self.launch(
            "group_by_expert",
            (self.experts,),
            *(ids, groups, sizes, ids.numel(), groups.stride(0)),
            tile=ROW_TILE,
        )
        inner = self._multiply(x, up, up_bias, groups, sizes, is_up=True)
        results = self._multiply(inner, down, down_bias, groups, sizes, is_up=False)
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
        self,
        x: Tensor,
        weights: ExpertWeights,
        bias: Tensor | None,
        groups: Tensor,
        sizes: Tensor,
        *,
        is_up: bool,
    ) -> Tensor:
        """Computes a row for each (token, expert) choice.

        If `is_up`, `x` has a row for each token. Otherwise it has a row for each choice.
        """
        choices, width = groups.shape[1] * self.chosen, self.inner if is_up else self.width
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
            *(x, weights.values, weights.scales, weights.zeros, bias, groups, sizes, out),
            *(x.stride(0), groups.stride(0)),
            experts=self.experts,
            choices_in_row=self.chosen if is_up else 1,
            depth=x.shape[1],
            width=width,
            kind=self.activation.function if is_up else None,
            gated=is_up and self.activation.gated,
            **encodings.layout(weights.quantization),
            packed_math=has_packed_math(self, weights.quantization),
            tile_experts=padded(self.experts),
            tile_rows=tile_rows,
            tile_width=side,
            tile_depth=side,
            num_stages=2,
        )
        return out


class Experts(GroupedExperts, ops.Experts):
    def stacks(self, up: Tensor, down: Tensor) -> tuple[ExpertWeights, ExpertWeights]:
        return ExpertWeights(up), ExpertWeights(down)


class QuantizedExperts(GroupedExperts, ops.QuantizedExperts):
    @property
    def stored_width(self) -> int:
        return packed_layout.words_in_row(encodings.as_packed(self.up_quantization), self.width)

    def pack_weight(self, name: str, weight: ops.QuantizedWeight) -> ops.Packed:
        return encodings.pack(weight, self.quantization_of(name), self.dtype)

    def stacks(self, up: ops.Packed, down: ops.Packed) -> tuple[ExpertWeights, ExpertWeights]:
        return _stack(up, self.up_quantization), _stack(down, self.down_quantization)


def _stack(packed: ops.Packed, quantization: ops.Quantization) -> ExpertWeights:
    codes, scales, zeros, _ = encodings.unpack(packed, quantization)
    return ExpertWeights(codes, scales, zeros, quantization)
