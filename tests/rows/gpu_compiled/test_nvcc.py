"""The kernels under the real nvcc, through the product's own command. Nothing is run."""

import ctypes
import re

import pytest

from polyrail import ops
from polyrail.devices.kernels.gpu import Target
from polyrail.devices.kernels.gpu.toolchain import ELEMENTS, Compiler


@pytest.mark.parametrize("dtype", ELEMENTS, ids=ops.dtype_name)
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_it_compiles_without_spills(arch, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--resource-usage --Werror=all-warnings")
    done = Compiler(Target("cuda", arch, 32)).compile(dtype, tmp_path / "kernels.so")
    assert done.returncode == 0, done.stderr
    report = done.stdout + done.stderr
    kernels = re.findall(rf"Compiling entry function '\w+' for '{arch}'", report)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", report)
    assert len(frames) >= len(kernels) > 0
    assert set(frames) == {("0", "0", "0")}, report

    # It loads with no runtime installed, and exports none that could be taken for torch's.
    library = ctypes.CDLL(str(tmp_path / "kernels.so"))
    assert hasattr(library, "polyrail_decode")
    assert not hasattr(library, "cudaGetErrorString")
