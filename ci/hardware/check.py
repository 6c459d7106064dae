"""Prints each check of the device as it ends. Unlike `polyrail devices --check`, it accepts no
missing tier."""

import sys
from unittest import mock

from ci.hardware.__main__ import SKIPPED
from ci.hardware.shared import DEVICE, IS_TINY
from polyrail import EngineOptions
from polyrail.devices.discovery import find_device
from polyrail.ops import dtype_name
from polyrail.testing import all_checks, open_trials

EXPECTED_PROVIDERS = {
    "nvidia": {"cuda", "cuda+triton"},
    "rocm": {"hip", "hip+triton"},
    "dcu": {"hip"},
    "ascend": {"torch-npu"},
    "xpu": {"triton"},
}

dtype, expected = sys.argv[1], EXPECTED_PROVIDERS.get(DEVICE, set())
if "--without-first-tier" in sys.argv:
    # Triton's norms, activations and sampler otherwise lie under the CUDA and HIP kernels.
    if not expected & {"cuda", "hip"}:
        sys.exit(SKIPPED)
    from polyrail.devices.kernels.gpu.kernel import Kernel

    device_class, expected = find_device(DEVICE), {"triton"}
    all_kernels = device_class.kernels
    mock.patch.object(
        device_class,
        "kernels",
        lambda self: [one for one in all_kernels(self) if not issubclass(one, Kernel)],
    ).start()

results = []
with open_trials(EngineOptions(device=DEVICE)) as trials:
    if not (chosen := [one for one in trials if dtype in ("first", dtype_name(one.dtype))]):
        sys.exit(SKIPPED)
    for check in all_checks(chosen[0])[:: 20 if IS_TINY else 1]:
        results.append(result := check.run(chosen[0]))
        print("ok  " if result.passed else "FAIL", result)
failed = sum(not result.passed for result in results)
print(f"{len(results) - failed} passed, {failed} failed")
if missing := expected - {result.provider for result in results}:
    print(f"Nothing ran on {', '.join(sorted(missing))}. `polyrail devices` says why.")
sys.exit(bool(failed or missing))
