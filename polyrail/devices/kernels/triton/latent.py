"""Launches the two halves of latent attention's projection, on the weight as it is stored."""

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.triton.kernel import SMALLEST_TILE, Kernel, tiles


class LatentProjection(Kernel, ops.LatentProjection):
    def absorb(self, q: Tensor, weight: Tensor) -> Tensor:
        return self._multiply(q, self._by_head(weight)[:, : self.key_dim], self.rope_dim)

    def __call__(self, latents: Tensor, weight: Tensor) -> Tensor:
        return self._multiply(latents, self._by_head(weight)[:, self.key_dim :].mT, 0)

    def _multiply(self, x: Tensor, matrices: Tensor, copied: int) -> Tensor:
        """`matrices` is [heads, inputs, outputs]."""
        _, inputs, outputs = matrices.shape
        # Exact float32 matmuls are unrolled into registers, so their tiles are smaller.
        tile = 32 if self.dtype == torch.float32 else 64
        tile_rows = tile if len(x) > SMALLEST_TILE else SMALLEST_TILE
        out = x.new_empty(len(x), self.heads * (copied + outputs))
        self.launch(
            "multiply_heads",
            (tiles(len(x), tile_rows), self.heads, tiles(max(outputs, copied), tile)),
            *(x, matrices, out, x.stride(0), len(x)),
            head_stride=matrices.stride(0),
            input_stride=matrices.stride(1),
            output_stride=matrices.stride(2),
            inputs=inputs,
            outputs=outputs,
            copied=copied,
            tile_rows=tile_rows,
            tile=tile,
            num_stages=2,
        )
        return out
