"""The kernels under the real nvcc, through the product's own command. Nothing is run."""

import pytest

from polyrail import ops
from polyrail.devices.kernels.gpu import Target
from polyrail.devices.kernels.gpu.compiler import ELEMENTS
from polyrail.devices.kernels.gpu.toolchain import ToolkitCompiler
from tests.rows.gpu_compiled import reports


@pytest.mark.parametrize("dtype", ELEMENTS, ids=ops.dtype_name)
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_it_compiles_without_spills(arch, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--resource-usage --Werror=all-warnings")
    module = tmp_path / "kernels.bin"
    outcome = ToolkitCompiler(Target("cuda", arch, 32)).compile(dtype, module)
    reports.assert_all_compiled_without_spills(outcome, arch, module)
