"""A few small cases for an op with a model's own settings, to check a kernel on first use."""

from dataclasses import replace
from functools import cache, partial

from polyrail.ops.attention import Attention
from polyrail.ops.base import Op
from polyrail.ops.cases import all_cases
from polyrail.ops.cases.attention import paged
from polyrail.ops.cases.quantized import product
from polyrail.ops.conformance import Case
from polyrail.ops.experts import ExpertsBase
from polyrail.ops.linear import LinearBase
from polyrail.ops.quantized import QuantizedLinear

MAX_WEIGHTS = 2**25
"""The host makes each weight twice in float32, so a larger one gets fewer rows."""
TILE = 256
"""Rows are dropped in multiples of this, so that the ragged edge of a kernel's tiles is kept."""
NARROW_WINDOW = 23
QUANTIZED_ROWS = (1, 4, 9, 19, 48, 130, 300)
"""Quantised products change their kernel or their tiles as the rows grow."""

BORROWED = {
    "activation": ("silu", "silu-aligned"),
    "experts": ("2-of-8-one-token", "2-of-8"),
    "causal_conv": ("steps",),
    "gated_delta_rule": ("steps",),
    "selective_scan": ("steps",),
    "grouped_norm": ("heads", "gate-before"),
    "linear": ("1x2048x2048", "3x77x131", "301x256x320"),
    "norm": ("rms-1x4096", "rms-19x77", "rms-5x64"),
    "quantized_experts": ("int4",),
    "rope": ("128of128",),
    "rope_angles": ("far", "stretched"),
    "scale": ("factor", "rows"),
}
"""Conformance cases whose inputs follow the op's settings. Other ops take all their cases."""


def cases_for(op: Op) -> list[Case]:
    """`op` is a contract, not a kernel. Some ops, such as collectives, have no cases."""
    op = _with_fewer_weights(op)
    if isinstance(op, Attention):
        return _attention_cases(op)
    if isinstance(op, QuantizedLinear):
        cases = [Case(f"{n}-rows", op, partial(product, tokens=n)) for n in QUANTIZED_ROWS]
    else:
        cases = [_borrow(op, label) for label in BORROWED.get(op.name, _cases_by_label(op.name))]
    if isinstance(op, LinearBase) and op.activation is None and op.out_features >= TILE:
        cases.append(_borrow(op, "int4-lookup" if isinstance(op, QuantizedLinear) else "lookup"))
    return cases


def _attention_cases(op: Attention) -> list[Case]:
    if op.block_size is None:
        return [_borrow(op, "uncached-prefixed" if op.prefixed else "uncached")]
    steps = {
        "decode": [(1, 1), (1, 1100), (1, 17), (1, 64)],
        "mixed": [(1, 1), (70, 70), (1, 300), (19, 290)],
    }
    cases = [
        Case(label, op, partial(paged, sequences=sequences, copied=True, prefixes=[0, 9, 5, 30]))
        for label, sequences in steps.items()
    ]
    if op.window is not None and not op.prefixed:
        # In a window of thousands, one key too many would hide within the tolerance.
        narrow = replace(op, window=min(op.window, NARROW_WINDOW))
        cases += [
            Case(f"{label}-window", narrow, partial(paged, sequences=sequences, freed=True))
            for label, sequences in steps.items()
        ]
    # That case has no prefixes, bias or sinks, and puts `block_size + 3` tokens in two blocks.
    if not op.prefixed and op.relative_reach is None and not op.has_sinks and op.block_size >= 3:
        cases.append(_borrow(op, "step"))
    return cases


def _with_fewer_weights(op: Op) -> Op:
    if isinstance(op, LinearBase):
        return replace(op, out_features=_cut(op.out_features, MAX_WEIGHTS // op.in_features))
    if isinstance(op, ExpertsBase):
        # The number of experts stays, since the routing kernel is built around it.
        inner = _cut(op.inner, MAX_WEIGHTS // (op.experts * op.width))
        return replace(op, inner=inner, width=_cut(op.width, MAX_WEIGHTS // (op.experts * inner)))
    return op


def _cut(size: int, most: int) -> int:
    return min(size, max(most // TILE, 1) * TILE + size % TILE)


def _borrow(op: Op, label: str) -> Case:
    return replace(_cases_by_label(op.name)[label], op=op)


@cache
def _cases_by_label(name: str) -> dict[str, Case]:
    return {case.label: case for case in all_cases() if case.op.name == name}
