"""Runs the tests in tests/rows/hardware, which take the card through the engine's features."""

import sys
from importlib.util import find_spec

from ci.hardware.__main__ import SKIPPED

if not (find_spec("pytest") and find_spec("xdist")):
    print("pytest or pytest-xdist is not installed.")
    sys.exit(SKIPPED)

import pytest

# Nearly all the time goes to compiling Triton's kernels, which takes one core for each process.
sys.exit(
    pytest.main(["-v", "-n", "6", "--tb=short", "-p", "no:cacheprovider", "tests/rows/hardware"])
)
