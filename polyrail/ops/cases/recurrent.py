import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from polyrail.ops.attention import AttentionMetadata
from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.recurrent import (
    NO_STATE,
    CausalConv,
    GatedDeltaRule,
    Recurrent,
    SelectiveScan,
)

STEPS: Sequence[tuple[list[int], list[int], dict[int, int]]] = (
    ([1, 37, 2], [NO_STATE] * 3, {0: 5, 16: 0, 37: 3, 38: 7, 39: 1}),
    # Two forks of one state, a snapshot, a draft's first token, and a sequence that starts now.
    ([1, 2, 5, 1, 3], [3, 3, 0, 7, NO_STATE], {0: 2, 2: 4, 7: 6}),
    ([1] * 5, [5, 1, 2, 4, 6], {}),
)
"""Each step's tokens and source for every sequence, and its targets by row."""
NUM_SLOTS = 8


def cases() -> Iterator[Case]:
    conv = CausalConv(channels=1100, taps=4, silu=True)
    delta = GatedDeltaRule(heads=4, groups=2, key_dim=128, value_dim=128)
    scan = SelectiveScan(heads=2, groups=1, key_dim=128, value_dim=64)
    odd: dict[str, Any] = {"heads": 3, "groups": 3, "key_dim": 21, "value_dim": 45}
    for op in conv, delta, scan:
        yield Case("steps", op, _steps)
        yield Case("whole", op, partial(_steps, has_cache=False))
    yield Case("odd", CausalConv(channels=77, taps=7), partial(_steps, has_bias=False))
    yield Case("odd", GatedDeltaRule(**odd), _steps)
    yield Case("odd", replace(SelectiveScan(**odd), min_time_step=0.1, max_time_step=0.8), _steps)


def _steps(op: Recurrent, make: Inputs, has_cache: bool = True, has_bias: bool = True) -> Call:
    """The layout of a state is the kernel's own, so only later steps can show that it is right."""
    states = torch.full((NUM_SLOTS, op.state_size), math.nan, device=make.device)
    for_tokens = _conv(op, make, has_bias) if isinstance(op, CausalConv) else _recurrence(op, make)
    calls = []
    for counts, sources, targets in STEPS if has_cache else STEPS[:1]:
        starts = [0, *accumulate(counts)]
        rows = AttentionMetadata(make.ints(starts), make.ints(counts), starts, counts)
        if has_cache:
            rows.state_sources = make.ints(sources)
            rows.state_targets = make.ints(
                [targets.get(row, NO_STATE) for row in range(starts[-1])]
            )
        calls.append(partial(for_tokens(starts[-1]), states if has_cache else None, rows))
    return lambda: tuple(call() for call in calls)


def _conv(op: CausalConv, make: Inputs, has_bias: bool) -> Callable[[int], Callable[..., Tensor]]:
    weight = op.pack("weight", make.floats(make.normal(op.channels, op.taps)))
    bias = make.floats(make.normal(op.channels)) if has_bias else None
    return lambda tokens: partial(
        op, make.activation(make.normal(tokens, op.channels)), weight, bias
    )


def _recurrence(op: Recurrent, make: Inputs) -> Callable[[int], Callable[..., Tensor]]:
    assert isinstance(op, GatedDeltaRule | SelectiveScan)
    skip, a_log, dt_bias = (make.floats(make.normal(op.heads) - shift) for shift in (0, 2, 1))

    def for_tokens(tokens: int) -> Callable[..., Tensor]:
        keys, values = op.groups * op.key_dim, op.heads * op.value_dim
        widths = [keys, keys, values, op.heads, op.heads]
        # Queries and keys lean the same way, or a sum that cancels would magnify its rounding.
        q, k, v, dt, beta = make.activation(make.normal(tokens, sum(widths)) + 0.5).split(widths, 1)
        return partial(
            op, q, k, v, dt, skip if isinstance(op, SelectiveScan) else beta, a_log, dt_bias
        )

    return for_tokens
