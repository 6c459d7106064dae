"""Launches products with quantised weights, which stay packed."""

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels import packed_layout
from polyrail.devices.kernels.triton.kernel import INT32_LIMIT, SMALLEST_TILE, Kernel, tiles

FEW_TOKENS = 2 * SMALLEST_TILE
LOOKUP_TILE = 1024


class QuantizedLinear(Kernel, ops.QuantizedLinear):
    def unsupported(self) -> str | None:
        size = self.out_features * packed_layout.words_in_row(self.quantization, self.in_features)
        if not self.wide_indices and size > INT32_LIMIT:
            return "this device's 32-bit indices cannot address the weight"
        return super().unsupported()

    def pack_weight(self, weight: ops.QuantizedWeight) -> ops.Packed:
        return packed_layout.pack(weight, self.quantization, self.dtype)

    def __call__(self, x: Tensor, weight: ops.Packed, bias: Tensor | None) -> Tensor:
        parts, activation = (
            packed_layout.PackedWeight.of(weight, self.quantization),
            self.activation,
        )
        x, out = parts.ordered(x), x.new_empty(len(x), self.output_width)
        tile_rows, tile_width, tile_depth, warps = self._tile(len(x))
        gated = activation is not None and activation.gated
        tile_width //= 2 if gated else 1
        self.launch(
            "multiply_quantized",
            (tiles(len(x), tile_rows), tiles(self.output_width, tile_width)),
            *(x, parts.codes, parts.scales, parts.zeros, bias, out),
            *(x.stride(0), len(x)),
            depth=self.in_features,
            width=self.output_width,
            kind=activation and activation.kind,
            gated=gated,
            **layout(self.quantization),
            tile_rows=tile_rows,
            tile_width=tile_width,
            tile_depth=tile_depth,
            num_warps=warps,
        )
        return out

    def lookup(self, ids: Tensor, weight: ops.Packed) -> Tensor:
        out = ids.new_empty(len(ids), self.in_features, dtype=self.activation_dtype)
        self.launch(
            "look_up_quantized",
            (len(ids), tiles(self.in_features, LOOKUP_TILE)),
            *(ids, *packed_layout.PackedWeight.of(weight, self.quantization), out),
            rows=self.out_features,
            depth=self.in_features,
            **layout(self.quantization),
            tile=LOOKUP_TILE,
        )
        return out

    def _tile(self, tokens: int) -> tuple[int, int, int, int]:
        """Chooses a tile: its tokens, its rows and columns of weights, and its number of warps."""
        few = tokens <= FEW_TOKENS
        # Triton uses no tensor cores for exact float32 matmuls, or on cards without bfloat16.
        if self.dtype == torch.float32 or (
            self.device and torch.bfloat16 not in self.device.dtypes
        ):
            return SMALLEST_TILE if few else 32, 32, 32, 4
        # A few tokens are memory-bound, so many programs each read a long part of a row. Many
        # tokens are compute-bound, so each dequantised weight is used for as many tokens as
        # possible.
        return (SMALLEST_TILE, 32, 256, 4) if few else (128, 128, 64, 8)


def layout(quantization: ops.Quantization | None) -> dict[str, int | None]:
    """Returns the constants that a program needs to read the codes of a quantised weight."""
    if quantization is None:
        return {"bits": None, "group_size": None}
    return {
        "bits": quantization.bits,
        "group_size": packed_layout.in_whole_runs(quantization.group_size),
    }
