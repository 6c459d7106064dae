"""The parts of a Gemma 4 block."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.layers.basic import (
    Add,
    Attention,
    Gate,
    Layer,
    Linear,
    Norm,
    Scale,
    SharedKVAttention,
    head_norm,
    parameter,
)
from polyrail.models.layers.blocks import Block, SandwichBlock
from polyrail.models.layers.routing import RoutedMoE
from polyrail.models.layers.tp_plan import ShardByHeads

PLAN = ShardByHeads(
    attention="attend",
    column_parallel={"q": "q", "k": "k", "v": "v"},
    row_parallel="out",
    replicated=("q_norm", "k_norm"),
)


class Gemma4Attention(nn.Module):
    """Normalises queries, keys and values. The values may come from the keys' projection."""

    tp_plan = PLAN

    def __init__(self, width: int, op: ops.Attention, bias: bool, eps: float, has_v: bool) -> None:
        super().__init__()
        q_width, kv_width = op.heads * op.head_dim, op.kv_heads * op.head_dim
        self.q, self.k = Linear(width, [q_width], bias), Linear(width, [kv_width], bias)
        self.v = Linear(width, [kv_width], bias) if has_v else None
        self.q_norm, self.k_norm = (head_norm(op.head_dim, eps) for _ in "qk")
        self.v_norm = head_norm(op.head_dim, eps, weighted=False)
        self.attend, self.out = Attention(op), Linear(q_width, [width], bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor) -> Tensor:
        q, k = self.q_norm(self.q(x)), self.k(x)
        v = self.v_norm(self.v(x) if self.v else k)
        return self.out.forward(self.attend(q, self.k_norm(k), v, angles, batch))


class Gemma4SharedAttention(nn.Module):
    tp_plan, k, v = PLAN, None, None

    def __init__(self, width: int, source: Attention, bias: bool, eps: float) -> None:
        super().__init__()
        q_width = source.op.heads * source.op.head_dim
        self.q, self.q_norm = Linear(width, [q_width], bias), head_norm(source.op.head_dim, eps)
        self.attend, self.out = SharedKVAttention(source), Linear(q_width, [width], bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor) -> Tensor:
        return self.out.forward(self.attend(self.q_norm(self.q(x)), angles, batch))


class ParallelExperts(nn.Module):
    """Experts that run beside the dense MLP, on their own norm of the residual stream."""

    def __init__(self, moe: RoutedMoE, eps: float) -> None:
        super().__init__()
        width = moe.router.op.width
        self.moe, self.router_scale, self.add = moe, Scale(width**-0.5), Add()
        self.router_norm, self.norm, self.out_norm, self.dense_norm = (
            Norm("rms", width, eps) for _ in range(4)
        )

    def forward(self, dense: Tensor, stream: Tensor) -> Tensor:
        y = self.moe(self.norm.of(stream), self.router_scale(self.router_norm.of(stream)))
        return self.add.forward(self.dense_norm.of(dense), self.out_norm.of(y))


class PerLayerBranch(nn.Module):
    """A third branch, in which the stream gates this layer's own embedding of the token."""

    def __init__(self, width: int, inner: int, kind: ops.ActivationKind, eps: float) -> None:
        super().__init__()
        self.up, self.gate = Linear(width, [inner], False, ops.Activation(kind=kind)), Gate()
        self.down, self.norm = Linear(inner, [width], False), Norm("rms", width, eps)

    def forward(self, stream: Tensor, embedded: Tensor) -> Tensor:
        return self.norm.of(self.down(self.gate(self.up(stream), embedded)))


class StoredScalar(Layer[ops.Gate]):
    """Multiplies by one number from the checkpoint, which is not trained."""

    initial_values: ClassVar = {"factor": 1}

    def __init__(self) -> None:
        super().__init__(ops.Gate())
        self.factor = parameter(1)

    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float32

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, self.factor.detach().expand(x.shape[0], 1))


class Gemma4Block(SandwichBlock):
    def __init__(
        self,
        block: Block,
        eps: float,
        experts: ParallelExperts | None,
        per_layer: PerLayerBranch | None,
    ) -> None:
        super().__init__(block, *(Norm("rms", block.mlp_norm.op.width, eps) for _ in range(2)))
        self.experts, self.per_layer = experts, per_layer
        self.add, self.scalar = Add(), StoredScalar()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: Batch,
        angles: Tensor,
        embedded: Tensor | None,
    ) -> tuple[Tensor, None]:
        x, stream = self.attention_norm(x, residual)
        x = self.attention_out_norm.of(self.attention(x, batch, angles))
        x, stream = self.mlp_norm(x, stream)
        x = self.experts(self.mlp(x), stream) if self.experts else self.mlp(x)
        stream = self.add(stream, self.mlp_out_norm.of(x))
        if self.per_layer:
            stream = self.add(stream, self.per_layer(stream, embedded))
        return self.scalar(stream), None
