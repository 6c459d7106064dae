"""Launches products with quantised weights, which stay packed."""

from functools import cached_property, partial

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels import packed_layout
from polyrail.devices.kernels.triton import encodings, product_tiles
from polyrail.devices.kernels.triton.kernel import INT32_LIMIT, SMALLEST_TILE, Kernel, padded, tiles

LOOKUP_TILE = 1024
SUM_TILE = 512


class QuantizedLinear(Kernel, ops.QuantizedLinear):
    extensions = ("variant", "encoding")

    def unsupported(self) -> str | None:
        size = self.out_features * packed_layout.words_in_row(
            encodings.as_packed(self.quantization), self.in_features
        )
        if not self.wide_indices and size > INT32_LIMIT:
            return "this device's 32-bit indices cannot address the weight"
        return super().unsupported()

    def pack_weight(self, weight: ops.QuantizedWeight) -> ops.Packed:
        return encodings.pack(weight, self.quantization, self.dtype)

    def __call__(self, x: Tensor, weight: ops.Packed, bias: Tensor | None) -> Tensor:
        parts = encodings.unpack(weight, self.quantization)
        most_tokens = max(padded(len(x)), SMALLEST_TILE)
        # Triton uses no tensor cores for exact float32 matmuls, or on cards without bfloat16.
        tensor_cores = self.dtype != torch.float32 and (
            self.device is None or torch.bfloat16 in self.device.dtypes
        )
        return self.run_fastest(
            f"{self._subject}, for up to {most_tokens} tokens",
            product_tiles.candidates(
                most_tokens, self.out_features, self.in_features, tensor_cores
            ),
            partial(self._product, parts.ordered(x), parts, bias),
        )

    def lookup(self, ids: Tensor, weight: ops.Packed) -> Tensor:
        out = ids.new_empty(len(ids), self.in_features, dtype=self.activation_dtype)
        self.launch(
            "look_up_quantized",
            (len(ids), tiles(self.in_features, LOOKUP_TILE)),
            *(ids, *encodings.unpack(weight, self.quantization), out),
            rows=self.out_features,
            depth=self.in_features,
            **encodings.layout(self.quantization),
            tile=LOOKUP_TILE,
        )
        return out

    @cached_property
    def _subject(self) -> str:
        of, activation = self.quantization, self.activation
        zeros = "" if of.symmetric else " with zero points"
        kind = of.encoding or f"int{of.bits}"
        gate = ", gated" if activation and activation.gated else ""
        return (
            f"Triton's {ops.dtype_name(self.dtype)} product with {self.out_features} x "
            f"{self.in_features} {kind} weights in groups of {of.group_size}{zeros}{gate}"
        )

    def _product(
        self,
        x: Tensor,
        weight: packed_layout.PackedWeight,
        bias: Tensor | None,
        tiling: product_tiles.Tiling,
    ) -> Tensor:
        out, activation = x.new_empty(len(x), self.output_width), self.activation
        if tiling.splits == 1:
            self._multiply(x, weight, bias, activation, tiling, out)
            return out
        # A second launch adds the partial sums in a fixed order. With atomic additions, the result
        # would change from run to run.
        sums = x.new_empty(tiling.splits, len(x), self.out_features, dtype=torch.float32)
        self._multiply(x, weight, None, None, tiling, sums)
        self.launch(
            "sum_splits",
            (len(x), tiles(self.output_width, SUM_TILE)),
            *(sums, bias, out, tiling.splits),
            width=self.output_width,
            kind=activation and activation.function,
            gated=activation is not None and activation.gated,
            tile=SUM_TILE,
        )
        return out

    def _multiply(
        self,
        x: Tensor,
        weight: packed_layout.PackedWeight,
        bias: Tensor | None,
        activation: ops.Activation | None,
        tiling: product_tiles.Tiling,
        out: Tensor,
    ) -> None:
        gated = activation is not None and activation.gated
        width, tile_width = out.shape[-1], tiling.width // (2 if gated else 1)
        self.launch(
            "multiply_quantized",
            (tiles(len(x), tiling.rows), tiles(width, tile_width), tiling.splits),
            *(x, weight.codes, weight.scales, weight.zeros, bias, out),
            *(x.stride(0), len(x)),
            depth=self.in_features,
            width=width,
            kind=activation and activation.function,
            gated=gated,
            **encodings.layout(self.quantization),
            packed_math=has_packed_math(self, self.quantization),
            tile_rows=tiling.rows,
            tile_width=tile_width,
            tile_depth=tiling.depth,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def has_packed_math(op: Kernel, quantization: ops.Quantization | None) -> bool:
    """Whether weights can be dequantised in the op's dtype, which takes half the instructions."""
    if quantization is None or quantization.encoding or op.compute_capability < 80:
        return False
    if op.dtype == torch.float16:  # a scale of another type might underflow
        return quantization.scale_dtype == torch.float16
    return op.dtype == torch.bfloat16 and quantization.bits == 4  # its mantissa has only 7 bits
