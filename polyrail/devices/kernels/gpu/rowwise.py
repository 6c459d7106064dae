"""The ops that treat each token by itself."""

from typing import get_args

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.gpu.entry_points import ABSENT, BLOCK_THREADS, Matrix
from polyrail.devices.kernels.gpu.kernel import Kernel, ceil_div, width_argument

FUNCTIONS = get_args(ops.ActivationKind)

Move = tuple[Matrix, Matrix]
"""A source and its destination."""
NO_MOVE = ABSENT, ABSENT


class Norm(Kernel, ops.Norm):
    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        tokens, width = x.shape[0], self.width
        out = self.output(tokens, width)
        total = x if residual is None else self.output(tokens, width)
        rows = [self.matrix(one, tokens, width) for one in (x, residual, out, total)]
        gains, shifts = self.matrix(weight, width), self.matrix(bias, width)
        self.launch(
            f"Norm<{width_argument(self.pack_width(*rows, gains, shifts))}>",
            (tokens, 1),
            *(*rows[0], *rows[1], *rows[2], *rows[3]),
            *(gains.data, shifts.data, self.kind == "layer", self.eps),
        )
        return out, total


class Activation(Kernel, ops.Activation):
    def __call__(self, x: Tensor) -> Tensor:
        tokens, width = x.shape[0], self.output_width(x.shape[-1])
        out = self.output(tokens, width)
        inputs = self.matrix(x, tokens, 2 * width if self.gated else width)
        outputs = self.matrix(out, tokens, width)
        pack_width = self.pack_width(inputs, outputs)
        self.launch(
            f"Activation<{width_argument(pack_width)}>",
            (tokens, ceil_div(width, BLOCK_THREADS * pack_width)),
            *(*inputs, *outputs, FUNCTIONS.index(self.kind)),
        )
        return out


class Rope(Kernel, ops.Rope):
    def __call__(self, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        tokens = q.shape[0]
        q_out, k_out = self.output(*q.shape), self.output(*k.shape)
        q_from, q_to, k_from, k_to = (
            self.matrix(x, tokens, x.shape[-1] // self.head_dim * self.head_dim)
            for x in (q, q_out, k, k_out)
        )
        rope_and_write(
            self,
            self.head_dim,
            q=(q_from, q_to),
            k=(k_from, k_to),
            angles=self.matrix(angles, tokens, self.rotary_dim, dtype=torch.float32),
            interleaved=self.interleaved,
        )
        return q_out, k_out


def rope_and_write(
    op: Kernel,
    head_dim: int,
    *,
    q: Move = NO_MOVE,
    k: Move,
    v: Move = NO_MOVE,
    slots: Matrix = ABSENT,
    angles: Matrix = ABSENT,
    interleaved: bool = False,
) -> None:
    """Launches the kernel that RoPE shares with the write to the KV cache."""
    pack_width = op.pack_width(*q, *k, *v, runs=(head_dim, angles.columns // 2))
    op.launch(
        f"RopeAndWrite<{width_argument(pack_width)}>",
        (k[0].rows, 3),
        *(*q[0], *q[1], *k[0], *k[1], *v[0], *v[1]),
        *(slots.data, *angles, head_dim, interleaved),
    )


class Sample(Kernel, ops.Sample):
    def __call__(self, logits: Tensor, settings: Tensor) -> Tensor:
        rows = logits.shape[0]
        tokens = self.output(rows, dtype=torch.int32)
        self.launch(
            "Sample",
            (rows, 1),
            *self.matrix(logits, rows, logits.shape[-1]),
            *self.matrix(settings, rows, 5, dtype=torch.float32),
            tokens.data_ptr(),
        )
        return tokens
