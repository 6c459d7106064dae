"""Which checks a device gets, and in which dtypes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from polyrail import EngineOptions
from polyrail.devices import open_device
from polyrail.errors import DeviceError
from polyrail.ops import dtype_name
from polyrail.testing.check import Check, Result, Trial
from polyrail.testing.models import model_checks
from polyrail.testing.ops import op_checks

KINDS = (op_checks, model_checks)
"""Each yields the checks that apply to a trial. The command and the suite run all of them."""


def all_checks(trial: Trial) -> list[Check]:
    return [check for kind in KINDS for check in kind(trial)]


@contextmanager
def open_trials(options: EngineOptions, timed: bool = False) -> Iterator[list[Trial]]:
    """A trial for `options.dtype`, or under `auto` one for each dtype of the device."""
    device = open_device(options.device, options.threads, options.device_ids)
    try:
        dtypes = [dtype for dtype in device.dtypes if options.dtype in ("auto", dtype_name(dtype))]
        if not dtypes:
            names = ", ".join(map(dtype_name, device.dtypes))
            raise DeviceError(f"{device.name} cannot run {options.dtype}. Choose from: {names}.")
        yield [Trial(device, dtype, options, timed) for dtype in dtypes]
    finally:
        # After a kernel's fault a driver may refuse every call. The model checks test `close`.
        with suppress(Exception):
            device.close()


def check_device(name: str, **options: Any) -> list[Result]:
    """Runs every check. The options are the engine's `dtype`, `ops`, `threads` and `block_size`."""
    with open_trials(EngineOptions.named(options | {"device": name}), timed=True) as trials:
        return [check.run(trial) for trial in trials for check in all_checks(trial)]
