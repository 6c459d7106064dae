"""The recurrent ops on the C++ kernels."""

import math
from functools import cached_property
from typing import Any

from torch import Tensor

from polyrail import ops
from polyrail.devices.cpu.kernel import Kernel
from polyrail.ops.recurrent import LinearRecurrence


class CausalConv(Kernel, ops.CausalConv):
    def pack(self, name: str, parameter: Tensor) -> Tensor:
        return parameter.T.contiguous() if name == "weight" else parameter

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor | None,
        rows: ops.AttentionMetadata,
    ) -> Tensor:
        out = self.native.output(*x.shape)
        self.call("causal_conv", x, weight, bias, self.silu, *_slots(states, rows), out)
        return out


class Recurrence(Kernel, LinearRecurrence):
    """One kernel serves both recurrences."""

    @cached_property
    def shape(self) -> Any:
        sizes = self.heads, self.groups, self.key_dim, self.value_dim
        return self.native.calls.RecurrenceShape(*sizes)

    @property
    def state_size(self) -> int:
        return int(self.shape.state_size())

    def run(self, tokens: int, *arguments: Any) -> Tensor:
        out = self.native.output(tokens, self.heads * self.value_dim)
        self.call("linear_recurrence", self.shape, *arguments, out)
        return out


class GatedDeltaRule(Recurrence, ops.GatedDeltaRule):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        states: Tensor | None,
        rows: ops.AttentionMetadata,
    ) -> Tensor:
        rule = beta, None, a_log, dt_bias, 0, math.inf
        return self.run(q.shape[0], q, k, v, dt, *rule, *_slots(states, rows))


class SelectiveScan(Recurrence, ops.SelectiveScan):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        skip: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        states: Tensor | None,
        rows: ops.AttentionMetadata,
    ) -> Tensor:
        rule = None, skip, a_log, dt_bias, self.min_time_step, self.max_time_step
        return self.run(q.shape[0], q, k, v, dt, *rule, *_slots(states, rows))


def _slots(states: Tensor | None, rows: ops.AttentionMetadata) -> tuple[Tensor | None, ...]:
    return rows.query_starts, states, rows.state_sources, rows.state_targets


RECURRENT = (CausalConv, GatedDeltaRule, SelectiveScan)
