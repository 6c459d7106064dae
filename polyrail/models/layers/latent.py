"""Multi-head latent attention (MLA), which caches one short vector a token for all heads."""

from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.layers.basic import Attention, Concat, Fused, Linear, Norm, parameter
from polyrail.models.layers.tp_plan import ShardByHeads

INNER_NORM_EPS = 1e-6
"""The two inner norms do not follow the config's `rms_norm_eps`."""


class LatentProjection(Fused[ops.LatentProjection]):
    def __init__(self, op: ops.LatentProjection) -> None:
        super().__init__(op)
        self.splits = [op.heads * (op.key_dim + op.value_dim)]
        self.weight = parameter(self.splits[0], op.rank)

    def resize(self, splits: list[int]) -> None:
        heads = splits[0] // (self.op.key_dim + self.op.value_dim)
        self.splits, self.op = splits, replace(self.op, heads=heads)

    def absorb(self, q: Tensor) -> Tensor:
        return self.op.absorb(q, self.weight)

    def forward(self, latents: Tensor) -> Tensor:
        return self.op(latents, self.weight)


class LatentAttention(nn.Module):
    """Prompts and decoding both attend to the latents, so that they round alike."""

    tp_plan = ShardByHeads(
        attention="attend",
        column_parallel={"q": "q", "kv_up": "q"},
        row_parallel="out",
        replicated=("q_down", "q_norm", "kv_down", "kv_norm"),
    )

    def __init__(
        self,
        width: int,
        sizes: ops.LatentProjection,
        q_rank: int | None,
        scale: float,
        interleaved: bool,
        bias: bool,
    ) -> None:
        super().__init__()
        self.q_down = Linear(width, [q_rank], bias) if q_rank else None
        self.q_norm = Norm("rms", q_rank, INNER_NORM_EPS) if q_rank else None
        self.q = Linear(q_rank or width, [sizes.heads * (sizes.key_dim + sizes.rope_dim)], False)
        self.kv_down = Linear(width, [sizes.rank, sizes.rope_dim], bias)
        self.kv_norm = Norm("rms", sizes.rank, INNER_NORM_EPS)
        self.kv_up, self.concat = LatentProjection(sizes), Concat()
        head_dim = sizes.rope_dim + sizes.rank
        op = ops.Attention(
            heads=sizes.heads,
            kv_heads=1,
            head_dim=head_dim,
            latent_dim=sizes.rank,
            scale=scale,
            rope=ops.Rope(head_dim=head_dim, rotary_dim=sizes.rope_dim, interleaved=interleaved),
        )
        self.attend = Attention(op)
        self.out = Linear(sizes.heads * sizes.value_dim, [width], bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None) -> Tensor:
        q = self.q(self.q_norm.of(self.q_down(x)) if self.q_down and self.q_norm else x)
        latent, rotary = self.kv_down.parts(x)
        key = self.concat(rotary, self.kv_norm.of(latent))
        return self.out.forward(
            self.kv_up(self.attend(self.kv_up.absorb(q), key, key, angles, batch))
        )
