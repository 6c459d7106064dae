"""Launches the ops that treat each token's row on its own."""

from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.triton.kernel import Kernel, padded, tiles

WIDEST_NORM = 32768  # a row is held in registers


class Norm(Kernel, ops.Norm):
    def unsupported(self) -> str | None:
        if self.width > WIDEST_NORM:
            return f"rows of {self.width} values are wider than {WIDEST_NORM}"
        return super().unsupported()

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out = x.new_empty(x.shape)
        total = x if residual is None else x.new_empty(x.shape)
        tile = padded(self.width)
        self.launch(
            "normalise",
            (len(x),),
            *(x, residual, weight, bias, out, total),
            *(x.stride(0), 0 if residual is None else residual.stride(0)),
            width=self.width,
            eps=self.eps,
            centred=self.kind == "layer",
            tile=tile,
            num_warps=4 if tile <= 2048 else 8,
        )
        return out, total


class Rope(Kernel, ops.Rope):
    def __call__(self, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
        heads, kv_heads, tile_heads = q.shape[1] // self.head_dim, k.shape[1] // self.head_dim, 16
        self.launch(
            "rotate",
            (len(q), tiles(max(heads, kv_heads), tile_heads)),
            *(q, k, angles, q_out, k_out),
            *(q.stride(0), k.stride(0), angles.stride(0)),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=self.head_dim,
            pairs=self.rotary_dim // 2,
            interleaved=self.interleaved,
            tile_heads=tile_heads,
            tile_pairs=padded(tiles(self.head_dim, 2)),
        )
        return q_out, k_out


class Activation(Kernel, ops.Activation):
    def __call__(self, x: Tensor) -> Tensor:
        width, tile = self.output_width(x.shape[1]), 1024
        out = x.new_empty(len(x), width)
        self.launch(
            "activate",
            (len(x), tiles(width, tile)),
            *(x, out, x.stride(0)),
            width=width,
            kind=self.kind,
            gated=self.gated,
            tile=tile,
        )
        return out
