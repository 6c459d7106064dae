"""The parts of a transformer that families share."""

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.layers import Attention, Linear, Norm


class SelfAttention(nn.Module):
    def __init__(self, width: int, op: ops.Attention, qkv_bias: bool, out_bias: bool) -> None:
        super().__init__()
        q_width, kv_width = op.heads * op.head_dim, op.kv_heads * op.head_dim
        self.qkv = Linear(width, [q_width, kv_width, kv_width], qkv_bias)
        self.attend = Attention(op)
        self.out = Linear(q_width, [width], out_bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).split_with_sizes(self.qkv.splits, dim=1)
        y: Tensor = self.out(self.attend(q, k, v, angles, batch))
        return y


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, activation: ops.Activation, bias: bool) -> None:
        super().__init__()
        self.up = Linear(width, [inner, inner] if activation.gated else [inner], bias, activation)
        self.down = Linear(inner, [width], bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(self.up(x))
        return y


class Block(nn.Module):
    """A pre-norm block. Its last branch goes out unadded, for the next norm to add as it reads."""

    def __init__(self, attention_norm: Norm, attention: SelfAttention, mlp_norm: Norm, mlp: Mlp):
        super().__init__()
        self.attention_norm, self.attention = attention_norm, attention
        self.mlp_norm, self.mlp = mlp_norm, mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, angles: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x, stream = self.mlp_norm(self.attention(x, batch, angles), stream)
        return self.mlp(x), stream
