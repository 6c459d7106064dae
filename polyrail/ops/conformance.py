"""Runs an op's case on a device and measures its distance from the float32 reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from polyrail.ops.base import Op
from polyrail.ops.registry import OpRegistry

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""The largest relative error allowed, by each of the two measures that a `Verdict` holds."""

ROUNDED_ROW_TOLERANCE = 2 * TOLERANCES[torch.bfloat16]
"""The row error allowed where a kernel may round its inputs to 8 bits.

That rounding is relative to the largest input of a group, so it costs a typical input more than
bfloat16 does. Done exactly, it gives the cases a row error of up to 1.8e-2.
"""

GUARD = 8
"""The width of the NaN border around each activation, which exposes out-of-bounds accesses."""

Call = Callable[[], Tensor | tuple[Tensor, ...]]


class Inputs:
    """Seeded inputs for one op. The device under test and the oracle get the same values."""

    def __init__(self, op: Op, rounding: OpRegistry, device: torch.device) -> None:
        self.op = op
        self.device = device
        self._rounding = rounding
        self._random = torch.Generator().manual_seed(0)
        self._watched: list[tuple[Tensor, Tensor]] = []

    def normal(self, *shape: int) -> Tensor:
        """Float32 values on the host, to be given to one of the methods below."""
        return torch.randn(shape, generator=self._random)

    def permutation(self, size: int) -> list[int]:
        return torch.randperm(size, generator=self._random).tolist()

    def activation(self, values: Tensor) -> Tensor:
        guarded = torch.nn.functional.pad(values, (GUARD,) * 4, value=math.nan)
        guarded = guarded.to(self._rounding.activation_dtype).to(self.op.activation_dtype)
        return self._watch(guarded)[GUARD:-GUARD, GUARD:-GUARD]

    def parameter(self, name: str, values: Tensor) -> Tensor:
        rounded = values.to(self._rounding.dtype).to(self.device, self.op.dtype)
        return self.op.pack(name, rounded)

    def floats(self, values: Sequence[Any] | Tensor) -> Tensor:
        return self._watch(torch.as_tensor(values, dtype=torch.float32))

    def ints(self, values: Sequence[Any]) -> Tensor:
        return self._watch(torch.tensor(values, dtype=torch.int32))

    def _watch(self, values: Tensor) -> Tensor:
        placed = values.to(self.device, copy=True)
        self._watched.append((placed, values))
        return placed

    def untouched(self) -> bool:
        return all(_errors(now.cpu(), before) == (0, 0) for now, before in self._watched)


@dataclass(frozen=True)
class Case:
    """`prepare` makes the inputs and returns the call to check, which can also be timed."""

    label: str
    op: Op
    prepare: Callable[[Any, Inputs], Call]
    rounds_inputs: bool = False
    """Whether a kernel may quantise its inputs to 8 bits. Such a case has bfloat16's tolerance."""

    @property
    def name(self) -> str:
        return f"{self.op.name}-{self.label}"


@dataclass(frozen=True)
class Verdict:
    provider: str
    error: float
    """The largest error of any value, relative to the largest expected value."""
    tolerance: float
    row_error: float
    """The mean error of the worst row, relative to the mean size of that row's expected values.

    One row of large values hides the mistakes of the other rows from `error`, but not from this.
    """
    row_tolerance: float
    inputs_untouched: bool
    call: Call = field(repr=False, compare=False)
    """Makes the same call on the device again, for timing."""

    @property
    def passed(self) -> bool:
        is_close = self.error <= self.tolerance and self.row_error <= self.row_tolerance
        return is_close and self.inputs_untouched


def check(case: Case, registry: OpRegistry, device: torch.device) -> Verdict:
    """Compares the implementation that `registry` binds with the reference on the host."""
    expected = _outputs(case.prepare(case.op, Inputs(case.op, registry, torch.device("cpu"))))
    op = registry.bind(case.op)
    inputs = Inputs(op, registry, device)
    call = case.prepare(op, inputs)
    actual = _outputs(call)
    errors = [_errors(*pair) for pair in zip(actual, expected, strict=True)]
    error, row_error = map(max, zip(*errors, strict=True))
    is_coarse = case.rounds_inputs and registry.dtype != torch.float32
    tolerance = TOLERANCES[torch.bfloat16 if is_coarse else registry.dtype]
    row_tolerance = ROUNDED_ROW_TOLERANCE if is_coarse else tolerance
    untouched = inputs.untouched()
    return Verdict(op.provider, error, tolerance, row_error, row_tolerance, untouched, call)


def _outputs(call: Call) -> list[Tensor]:
    result = call()
    return [output.cpu() for output in (result if isinstance(result, tuple) else (result,))]


def _errors(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """A verdict's `error` and `row_error`. Shapes, integers, infinities and NaNs must be exact."""
    if actual.shape != expected.shape:
        return math.inf, math.inf
    exact = ~expected.isfinite() if expected.is_floating_point() else torch.ones_like(expected) > 0
    actual, expected = actual.double(), expected.double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if not same[exact].all() or not actual[~exact].isfinite().all():
        return math.inf, math.inf
    if same.all():
        return 0.0, 0.0
    errors, sizes = (x.abs().masked_fill(exact, 0) for x in (actual - expected, expected))
    # A row that should be all zeros has no error if it is, and an infinite one if it is not.
    by_row = torch.where(errors.any(-1), errors.sum(-1) / sizes.sum(-1), 0)
    return float(errors.max() / sizes.max()), float(by_row.max())
