"""Prints every check of a device. Unlike `polyrail devices --check`, it accepts no missing tier."""

import sys

from polyrail import PolyrailError
from polyrail.testing import check_device

EXPECTED_PROVIDERS = {
    "nvidia": {"cuda", "cuda+triton"},
    "rocm": {"hip", "hip+triton"},
    "dcu": {"hip"},
    "ascend": {"torch-npu"},
    "xpu": {"triton"},
}

device = sys.argv[1]
try:
    results = check_device(device)
except PolyrailError as error:
    sys.exit(f"error: {error}")
for result in results:
    speed = "" if result.seconds is None else f"; {result.seconds * 1e6:.0f} us"
    print("ok  " if result.passed else "FAIL", f"{result}{speed}")
failed = sum(not result.passed for result in results)
print(f"{len(results) - failed} passed, {failed} failed")
missing = EXPECTED_PROVIDERS.get(device, set()) - {result.provider for result in results}
if missing:
    print(f"Nothing ran on {', '.join(sorted(missing))}. `polyrail devices` says why.")
sys.exit(bool(failed or missing))
