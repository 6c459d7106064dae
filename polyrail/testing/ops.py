"""Each op's conformance cases, with the time that a call takes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from time import perf_counter

from polyrail.devices import Device
from polyrail.ops import Attention, conformance
from polyrail.ops.cases import all_cases
from polyrail.ops.conformance import Call, Case
from polyrail.testing.check import Check, Result, Trial

SECONDS_A_CASE = 0.005


def op_checks(trial: Trial) -> Iterator[Check]:
    cases = all_cases()
    for case in [*cases, *_with_block_size(cases, trial.block_size)]:
        yield Check(case.op.name, case.label, partial(_measure, case))


def _with_block_size(cases: list[Case], size: int) -> Iterator[Case]:
    """A kernel that serves only its device's block size would otherwise sit most cases out."""
    for case in cases:
        if isinstance(case.op, Attention) and case.op.block_size == Device.block_size != size:
            op = replace(case.op, block_size=size)
            yield replace(case, label=f"{case.label}-blocks-of-{size}", op=op)


def _measure(case: Case, trial: Trial, result: Result) -> None:
    result.provider = trial.registry.bind(case.op).provider
    verdict = conformance.check(case, trial.registry, trial.device.torch_device)
    result.error, result.tolerance = verdict.error, verdict.tolerance
    if not verdict.inputs_untouched:
        result.fault = "it wrote to its inputs, or around them"
    elif result.passed and not verdict.passed:
        result.fault = (
            f"the mean error of a row is {verdict.row_error:.2g}, "
            f"and {verdict.row_tolerance:g} is allowed"
        )
    if trial.timed and result.passed:
        once = _seconds_a_call(verdict.call, trial.device, 1)
        calls = int(SECONDS_A_CASE / once)
        result.seconds = _seconds_a_call(verdict.call, trial.device, calls) if calls else once


def _seconds_a_call(call: Call, device: Device, calls: int) -> float:
    device.synchronize()
    start = perf_counter()
    for _ in range(calls):
        call()
    device.synchronize()
    return (perf_counter() - start) / calls
