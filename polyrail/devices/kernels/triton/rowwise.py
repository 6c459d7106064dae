"""Launches the ops that treat each token's row on its own."""

from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.triton.kernel import Kernel, padded, tiles

WIDEST_NORM = 32768  # a row is held in registers
ROW_TILE = 1024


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


class GroupedNorm(Kernel, ops.GroupedNorm):
    def unsupported(self) -> str | None:
        if self.group_size > WIDEST_NORM:
            return f"groups of {self.group_size} values are wider than {WIDEST_NORM}"
        return super().unsupported()

    def __call__(self, x: Tensor, gate: Tensor | None, weight: Tensor | None) -> Tensor:
        out, tile = x.new_empty(x.shape), padded(self.group_size)
        self.launch(
            "normalise_groups",
            (len(x), x.shape[1] // self.group_size),
            *(x, gate, weight, out, x.stride(0), 0 if gate is None else gate.stride(0)),
            group_size=self.group_size,
            shares_weight=weight is not None and len(weight) == self.group_size,
            gates_input=self.gate == "before",
            eps=self.eps,
            tile=tile,
            num_warps=min(max(tile // 512, 1), 8),
        )
        return out


class Gate(Kernel, ops.Gate):
    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        out, width = x.new_empty(x.shape), x.shape[1]
        self.launch(
            "apply_gate",
            (len(x), tiles(width, ROW_TILE)),
            *(x, gate, out, x.stride(0), gate.stride(0)),
            width=width,
            one_column=gate.shape[1] == 1,
            sigmoid=self.sigmoid,
            tile=ROW_TILE,
        )
        return out


class Concat(Kernel, ops.Concat):
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        out = x.new_empty(len(x), width := x.shape[1] + y.shape[1])
        self.launch(
            "concatenate",
            (len(x), tiles(width, ROW_TILE)),
            *(x, y, out, x.stride(0), y.stride(0)),
            x_width=x.shape[1],
            width=width,
            tile=ROW_TILE,
        )
        return out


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
    extensions = ("variant",)

    def __call__(self, x: Tensor) -> Tensor:
        width, tile = self.output_width(x.shape[1]), ROW_TILE
        out = x.new_empty(len(x), width)
        self.launch(
            "activate",
            (len(x), tiles(width, tile)),
            *(x, out, x.stride(0)),
            width=width,
            kind=self.function,
            gated=self.gated,
            tile=tile,
        )
        return out
