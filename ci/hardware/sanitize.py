"""Runs decoding, sampling and a quantised product under a tool of NVIDIA's compute-sanitizer."""

import os
import shutil
import sys

from ci.hardware.__main__ import SKIPPED
from ci.hardware.shared import DEVICE
from polyrail.devices import open_device
from polyrail.ops.cases import all_cases
from polyrail.ops.conformance import check

CASES = ("attention-mixed-decode", "sample-all-filters", "quantized_linear-int4-1")

if sys.argv[1] != "cases":
    if DEVICE != "nvidia" or not (sanitizer := shutil.which("compute-sanitizer")):
        print("compute-sanitizer is not installed, or does not serve this device.")
        sys.exit(SKIPPED)
    tool = [sanitizer, "--tool", sys.argv[1], "--error-exitcode", "1"]
    # torch's allocator would hide an overrun inside its own large blocks.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    os.execve(
        sanitizer, [*tool, sys.executable, "-m", "ci.hardware.sanitize", "cases"], environment
    )

device, by_name = open_device(DEVICE), {case.name: case for case in all_cases()}
registry = device.registry(device.dtypes[0])
verdicts = {name: check(by_name[name], registry, device.torch_device) for name in CASES}
for name, verdict in verdicts.items():
    print("ok  " if verdict.passed else "FAIL", f"{name} ({verdict.provider})")
sys.exit(not all(verdict.passed for verdict in verdicts.values()))
