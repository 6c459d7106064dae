"""One check of one kernel, in whichever process has opened the device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from polyrail.devices.contract import Device
from polyrail.errors import first_line, is_host_error, is_out_of_memory
from polyrail.ops import Op, conformance
from polyrail.ops.cases.at_settings import cases_for

SLACK = 2
"""On the conformance tolerances. A false alarm costs a whole tier, and real faults are larger."""


@dataclass(frozen=True)
class KernelCheck:
    op: Op
    """The contract, with the model's settings."""
    dtype: torch.dtype
    kernels: tuple[tuple[int, str], ...]
    """The kernel, then those of its nested ops: each one's index in `Device.kernels`, and name.

    The classes themselves may be made at run time, so another process could not import them.
    """


class Outcome(NamedTuple):
    fault: str | None
    is_conclusive: bool = True
    """If not, the next start checks again."""


def run_check(device: Device, check: KernelCheck) -> Outcome:
    registry = device.registry(check.dtype)
    registry.kernels = [registry.kernels[index] for index, _ in check.kernels]
    registry.logs_fallbacks = False
    device.activate()
    has_run = False
    for case in cases_for(check.op):
        try:
            with torch.inference_mode(), device.tuner.checking():
                verdict = conformance.check(case, registry, device.torch_device)
        except Exception as error:
            if is_out_of_memory(error):
                return Outcome(None, is_conclusive=False)
            fault = f"it raised {type(error).__name__}: {first_line(error)}"
            return Outcome(fault, is_conclusive=not is_host_error(error))
        has_run |= verdict.provider != "reference"  # the kernel may refuse a case in this process
        if not verdict.inputs_untouched:
            return Outcome("it wrote to its inputs, or around them")
        measures = (verdict.error, verdict.tolerance), (verdict.row_error, verdict.row_tolerance)
        for distance, tolerance in measures:
            if not distance <= SLACK * tolerance:
                return Outcome(f"its error is {distance:.2g}, and {SLACK * tolerance:g} is allowed")
    return Outcome(None, is_conclusive=has_run)
