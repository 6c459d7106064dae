"""Launches the recurrent ops. Grids depend only on tensor shapes."""

import math

from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.triton.kernel import Kernel, padded, tiles
from polyrail.ops.recurrent import LinearRecurrence

CHANNEL_TILE = 1024
STATE_TILE = 4096
"""The values of a state that one program holds in registers."""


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
        out = x.new_empty(x.shape)
        self.launch(
            "convolve",
            (len(x), tiles(self.channels, CHANNEL_TILE)),
            *(x, weight, bias, out, rows.query_starts),
            *(states, rows.state_sources, rows.state_targets, x.stride(0), len(rows.lengths)),
            channels=self.channels,
            taps=self.taps,
            silu=self.silu,
            tile=CHANNEL_TILE,
        )
        return out


class Recurrence(Kernel, LinearRecurrence):
    """One program serves both recurrences. It takes a prompt one token after another too."""

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta_or_skip: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        states: Tensor | None,
        rows: ops.AttentionMetadata,
    ) -> Tensor:
        is_delta, least, most = True, 0.0, math.inf
        if isinstance(self, ops.SelectiveScan):
            is_delta, least, most = False, self.min_time_step, self.max_time_step
        beta, skip = (beta_or_skip, None) if is_delta else (None, beta_or_skip)
        out, tile_keys = v.new_empty(v.shape), padded(self.key_dim)
        tile_values = min(max(STATE_TILE // tile_keys, 1), padded(self.value_dim))
        self.launch(
            "scan",
            (len(rows.lengths), self.heads, tiles(self.value_dim, tile_values)),
            *(q, k, v, dt, beta, skip, a_log, dt_bias, out, rows.query_starts),
            *(states, rows.state_sources, rows.state_targets),
            *(one.stride(0) for one in (q, k, v, dt, beta_or_skip)),
            heads=self.heads,
            group_size=self.heads // self.groups,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            min_time_step=float(least),
            max_time_step=None if most == math.inf else float(most),
            tile_keys=tile_keys,
            tile_values=tile_values,
        )
        return out


class GatedDeltaRule(Recurrence, ops.GatedDeltaRule): ...


class SelectiveScan(Recurrence, ops.SelectiveScan): ...
