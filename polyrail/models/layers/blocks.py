"""The parts of a transformer that families share."""

from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.layers.basic import Attention, Experts, Linear, Norm, Scale
from polyrail.models.layers.tp_plan import ShardByFeatures, ShardByHeads, ShardEachExpert


class SelfAttention(nn.Module):
    tp_plan = ShardByHeads(attention="attend", column_parallel={"qkv": "qkv"}, row_parallel="out")

    def __init__(self, width: int, op: ops.Attention, qkv_bias: bool, out_bias: bool) -> None:
        super().__init__()
        q_width, kv_width = op.heads * op.head_dim, op.kv_heads * op.head_dim
        self.qkv = Linear(width, [q_width, kv_width, kv_width], qkv_bias)
        self.attend = Attention(op)
        self.out = Linear(q_width, [width], out_bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None = None) -> Tensor:
        return self.out.forward(self.attend(*self.qkv.parts(x), angles, batch))


class UnfusedAttention(nn.Module):
    """`SelfAttention` for a checkpoint that quantises its three projections in different ways."""

    tp_plan = ShardByHeads(
        attention="attend", column_parallel={"q": "q", "k": "k", "v": "v"}, row_parallel="out"
    )

    def __init__(self, fused: SelfAttention) -> None:
        super().__init__()
        width, has_bias = fused.qkv.op.in_features, fused.qkv.bias is not None
        with fused.qkv.weight.device:
            self.q, self.k, self.v = (Linear(width, [n], has_bias) for n in fused.qkv.splits)
        self.attend, self.out = fused.attend, fused.out

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None = None) -> Tensor:
        return self.out.forward(self.attend(self.q(x), self.k(x), self.v(x), angles, batch))


class ScaledQueryAttention(SelfAttention):
    """Multiplies each token's queries by its `query_scale` feature, if the batch has one."""

    def __init__(self, width: int, op: ops.Attention, qkv_bias: bool) -> None:
        super().__init__(width, op, qkv_bias, out_bias=False)
        self.scale = Scale()

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv.parts(x)
        q = self.scale(q, batch.marks.get("query_scale"))
        return self.out.forward(self.attend(q, k, v, angles, batch))


class NormedAttention(nn.Module):
    """Attention with QK-norm, which normalises each query head and each key head.

    The projections are not fused, so that each one's output can be viewed as a row for each head.
    """

    tp_plan = ShardByHeads(
        attention="attend",
        column_parallel={"q": "q", "k": "k", "v": "v"},
        row_parallel="out",
        replicated=("q_norm", "k_norm"),
    )

    def __init__(
        self, width: int, op: ops.Attention, bias: bool, eps: float, out_bias: bool = True
    ) -> None:
        """With `bias`, the output projection has one too, unless `out_bias` is false."""
        super().__init__()
        q_width, kv_width = op.heads * op.head_dim, op.kv_heads * op.head_dim
        self.q, self.k, self.v = (Linear(width, [n], bias) for n in (q_width, kv_width, kv_width))
        self.q_norm, self.k_norm = (Norm("rms", op.head_dim, eps) for _ in "qk")
        self.head_dim = op.head_dim
        self.attend = Attention(op)
        self.out = Linear(q_width, [width], bias and out_bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None) -> Tensor:
        q = self.q_norm.of(self.q(x).view(-1, self.head_dim)).view(len(x), -1)
        k = self.k_norm.of(self.k(x).view(-1, self.head_dim)).view(len(x), -1)
        return self.out.forward(self.attend(q, k, self.v(x), angles, batch))


class CrossAttention(nn.Module):
    """Attends to an encoder's output, whose keys and values `encode` puts in the cache."""

    tp_plan = ShardByHeads(
        attention="attend", column_parallel={"q": "q", "kv": "kv"}, row_parallel="out"
    )

    def __init__(self, width: int, op: ops.Attention, bias: bool) -> None:
        super().__init__()
        q_width, kv_width = op.heads * op.head_dim, op.kv_heads * op.head_dim
        self.q = Linear(width, [q_width], bias)
        self.kv = Linear(width, [kv_width, kv_width], bias)
        self.attend = Attention(replace(op, causal=False, relative_reach=None), cross=True)
        self.out = Linear(q_width, [width], bias)

    def encode(self, encoded: Tensor, sources: Batch) -> None:
        assert sources.caches is not None and sources.rows.slots is not None  # noqa: PT018
        k, v = self.kv.parts(encoded)
        self.attend.op.write(sources.caches[self.attend], k, v, sources.rows.slots)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.caches is not None and batch.cross is not None  # noqa: PT018
        return self.out.forward(self.attend.op(self.q(x), batch.caches[self.attend], batch.cross))


class Mlp(nn.Module):
    tp_plan = ShardByFeatures(column_parallel="up", row_parallel="down")

    def __init__(self, width: int, inner: int, activation: ops.Activation, bias: bool) -> None:
        super().__init__()
        self.up = Linear(width, [inner, inner] if activation.gated else [inner], bias, activation)
        self.down = Linear(inner, [width], bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down.forward(self.up(x))


class MoE(nn.Module):
    tp_plan = ShardEachExpert(experts="experts", replicated=("router",))

    def __init__(self, op: ops.Experts) -> None:
        super().__init__()
        self.router = Linear(op.width, [op.experts], bias=False)
        self.experts = Experts(op)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts.forward(x, self.router(x))


class Block(nn.Module):
    """A pre-norm block.

    It returns the MLP's output and the residual separately, because the next norm fuses their sum.
    """

    def __init__(
        self,
        attention_norm: Norm,
        attention: nn.Module,
        mlp_norm: Norm,
        mlp: nn.Module,
        cross_norm: Norm | None = None,
        cross: CrossAttention | None = None,
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = attention_norm, attention
        self.cross_norm, self.cross = cross_norm, cross
        self.mlp_norm, self.mlp = mlp_norm, mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, angles: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        x, stream = self.attention_norm(x, residual)
        x = self.attention(x, batch, angles)
        if self.cross and self.cross_norm:
            x, stream = self.cross_norm(x, stream)
            x = self.cross(x, batch)
        x, stream = self.mlp_norm(x, stream)
        return self.mlp(x), stream


class PostNormBlock(Block):
    """Each norm follows its residual add, so the block never returns a separate residual."""

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, angles: Tensor | None = None
    ) -> tuple[Tensor, None]:
        assert residual is None
        x = self.attention_norm.of(self.attention(x, batch, angles), x)
        if self.cross and self.cross_norm:
            x = self.cross_norm.of(self.cross(x, batch), x)
        return self.mlp_norm.of(self.mlp(x), x), None


class SandwichBlock(Block):
    """A pre-norm block that also normalises each branch's output."""

    def __init__(self, block: Block, attention_out_norm: Norm, mlp_out_norm: Norm) -> None:
        super().__init__(block.attention_norm, block.attention, block.mlp_norm, block.mlp)
        self.attention_out_norm, self.mlp_out_norm = attention_out_norm, mlp_out_norm

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, angles: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x = self.attention_out_norm.of(self.attention(x, batch, angles))
        x, stream = self.mlp_norm(x, stream)
        return self.mlp_out_norm.of(self.mlp(x)), stream


class ScaledBlock(Block):
    """A pre-norm block that multiplies each branch's output by a constant."""

    def __init__(self, block: Block, factor: float) -> None:
        super().__init__(block.attention_norm, block.attention, block.mlp_norm, block.mlp)
        self.scale = Scale(factor)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, angles: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x, stream = self.mlp_norm(self.scale(self.attention(x, batch, angles)), stream)
        return self.scale(self.mlp(x)), stream


class OneBranchBlock(nn.Module):
    """A pre-norm block with either a layer that mixes tokens, or an MLP."""

    def __init__(self, norm: Norm, mixer: nn.Module | None, mlp: nn.Module | None = None) -> None:
        super().__init__()
        self.norm, self.mixer, self.mlp = norm, mixer, mlp

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self.norm(x, residual)
        if self.mixer:
            x = self.mixer(x, batch)
        return self.mlp(x) if self.mlp else x, stream


def plain_attention(width: int, heads: int) -> ops.Attention:
    """Standard multi-head attention: the heads divide the width, and each has its own KV head."""
    head_dim = width // heads
    return ops.Attention(heads=heads, kv_heads=heads, head_dim=head_dim, scale=head_dim**-0.5)


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for the largest power of two, then every other term of the next."""
    most = 1 << (heads.bit_length() - 1)
    exponents = [*range(2, 2 * most + 1, 2), *range(1, 2 * (heads - most), 2)]
    return tuple(2 ** (-4 * exponent / most) for exponent in exponents)
