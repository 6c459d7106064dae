"""The kernels under the real hipcc, through the product's own command. Nothing is run."""

import ctypes
import re

import pytest

from polyrail import ops
from polyrail.devices.kernels.gpu import Target
from polyrail.devices.kernels.gpu.toolchain import ELEMENTS, Compiler


@pytest.mark.parametrize("dtype", ELEMENTS, ids=ops.dtype_name)
@pytest.mark.parametrize("arch", ["gfx906", "gfx90a"])
def test_it_compiles_within_a_dcus_limits(arch, dtype, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HIPCC_COMPILE_FLAGS_APPEND", "-save-temps")
    done = Compiler(Target("hip", arch, 64)).compile(dtype, tmp_path / "kernels.so")
    assert done.returncode == 0, done.stderr
    (assembly,) = (path.read_text() for path in tmp_path.glob(f"*{arch}.s"))

    def of_all_kernels(fact):
        return {int(value) for value in re.findall(rf"\.{fact}: +(\d+)", assembly)}

    assert of_all_kernels("wavefront_size") == {64}
    assert of_all_kernels("max_flat_workgroup_size") == {256}
    assert of_all_kernels("private_segment_fixed_size") == {0}  # where spills would go
    assert hasattr(ctypes.CDLL(str(tmp_path / "kernels.so")), "polyrail_decode")
