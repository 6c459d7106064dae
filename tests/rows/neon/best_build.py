"""A pytest plugin for the emulated Python: tests see only the build that its CPU picks."""

import sys
from pathlib import Path

from polyrail.devices import cpu
from polyrail.devices.cpu.native import runnable_builds

cpu.__path__.append(str(Path("build/neon/kernels").resolve()))
RUNNABLE = runnable_builds()
sys.modules[f"{cpu.__name__}._builds"].runnable_builds = lambda: RUNNABLE[:1]
