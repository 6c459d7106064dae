"""The layers that keep a state for each sequence, and the mixers that are built around them."""

from dataclasses import replace
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.layers.basic import (
    Fused,
    Gate,
    GateLinear,
    GroupedNorm,
    Layer,
    Linear,
    parameter,
)
from polyrail.models.layers.tp_plan import ShardByFeatures, ShardByHeads
from polyrail.ops.recurrent import Recurrent

RecurrentT = TypeVar("RecurrentT", bound=Recurrent)


class RecurrentLayer(Layer[RecurrentT]):
    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float32

    def states(self, batch: Batch) -> Tensor | None:
        return None if batch.caches is None else batch.caches[self]


class CausalConv(RecurrentLayer[ops.CausalConv], Fused[ops.CausalConv]):
    def __init__(self, splits: list[int], taps: int, bias: bool, silu: bool) -> None:
        super().__init__(ops.CausalConv(channels=sum(splits), taps=taps, silu=silu))
        self.splits = splits
        self.weight = parameter(sum(splits), taps)
        self.bias = parameter(sum(splits)) if bias else None

    def resize(self, splits: list[int]) -> None:
        self.splits, self.op = splits, replace(self.op, channels=sum(splits))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x, states = batch.expanded(x), self.states(batch)
        return batch.contracted(self.op(x, self.weight, self.bias, states, batch.rows))

    def parts(self, x: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        return self.forward(x, batch).split_with_sizes(self.splits, dim=1)


class Recurrence(RecurrentLayer[ops.GatedDeltaRule | ops.SelectiveScan]):
    initial_values: ClassVar = {"a_log": 0, "dt_bias": -3, "skip": 1}

    def __init__(self, op: ops.GatedDeltaRule | ops.SelectiveScan) -> None:
        super().__init__(op)
        self.a_log, self.dt_bias = parameter(op.heads), parameter(op.heads)
        self.skip = parameter(op.heads) if isinstance(op, ops.SelectiveScan) else None

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, batch: Batch, beta: Tensor | None = None
    ) -> Tensor:
        """The delta rule takes `beta`, where a selective scan has a parameter."""
        beta_or_skip = self.skip if beta is None else batch.expanded(beta)
        assert beta_or_skip is not None
        (q, k, v, dt), states = map(batch.expanded, (q, k, v, dt)), self.states(batch)
        y = self.op(q, k, v, dt, beta_or_skip, self.a_log, self.dt_bias, states, batch.rows)
        return batch.contracted(y)


class GatedDeltaNet(nn.Module):
    tp_plan = ShardByHeads(
        attention="recurrence",
        column_parallel={"in_proj": "gghh", "gates": "hh", "conv": "ggh"},
        row_parallel="out_proj",
        replicated=("norm",),
    )

    def __init__(self, width: int, op: ops.GatedDeltaRule, taps: int, eps: float) -> None:
        super().__init__()
        keys, values = op.groups * op.key_dim, op.heads * op.value_dim
        self.in_proj = Linear(width, [keys, keys, values, values], bias=False)
        self.gates = GateLinear(width, [op.heads, op.heads], bias=False)
        self.conv = CausalConv([keys, keys, values], taps, bias=False, silu=True)
        self.recurrence = Recurrence(op)
        norm = ops.GroupedNorm(group_size=op.value_dim, eps=eps, gate="after")
        self.norm = GroupedNorm(norm, op.value_dim)
        self.out_proj = Linear(values, [width], bias=False)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None = None) -> Tensor:
        projected, channels = self.in_proj(x), self.conv.op.channels
        q, k, v = self.conv.parts(projected[:, :channels], batch)
        beta, dt = self.gates.parts(x)
        y = self.recurrence(q, k, v, dt, batch, beta)
        return self.out_proj.forward(self.norm(y, projected[:, channels:]))


class Mamba2Mixer(nn.Module):
    tp_plan = ShardByHeads(
        attention="recurrence",
        column_parallel={"in_proj": "hhggh", "conv": "hgg"},
        row_parallel="out_proj",
        norm_by_groups="norm",
    )

    def __init__(
        self, width: int, op: ops.SelectiveScan, taps: int, eps: float, bias: bool, conv_bias: bool
    ) -> None:
        super().__init__()
        keys, values = op.groups * op.key_dim, op.heads * op.value_dim
        self.in_proj = Linear(width, [values, values, keys, keys, op.heads], bias)
        self.conv = CausalConv([values, keys, keys], taps, conv_bias, silu=True)
        self.recurrence = Recurrence(op)
        norm = ops.GroupedNorm(group_size=values // op.groups, eps=eps, gate="before")
        self.norm = GroupedNorm(norm, values)
        self.out_proj = Linear(values, [width], bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None = None) -> Tensor:
        widths = [self.in_proj.splits[0], self.conv.op.channels, self.in_proj.splits[-1]]
        gate, convolved, dt = self.in_proj(x).split_with_sizes(widths, dim=1)
        v, k, q = self.conv.parts(convolved, batch)
        return self.out_proj.forward(self.norm(self.recurrence(q, k, v, dt, batch), gate))


class ShortConv(nn.Module):
    """LFM2's mixer: a short convolution, with one gate on its input and another on its output."""

    tp_plan = ShardByFeatures(column_parallel="in_proj", row_parallel="out_proj", between=("conv",))

    def __init__(self, width: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.in_proj = Linear(width, [width] * 3, bias)
        self.conv, self.gate = CausalConv([width], taps, bias, silu=False), Gate()
        self.out_proj = Linear(width, [width], bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None = None) -> Tensor:
        before, after, x = self.in_proj.parts(x)
        return self.out_proj.forward(self.gate(self.conv(self.gate(x, before), batch), after))
