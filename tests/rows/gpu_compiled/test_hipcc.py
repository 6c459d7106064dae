"""The kernels under the real hipcc, through the product's own command. Nothing is run."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from polyrail import ops
from polyrail.devices.kernels.gpu import Target
from polyrail.devices.kernels.gpu.compiler import ELEMENTS
from polyrail.devices.kernels.gpu.driver import HipDriver
from polyrail.devices.kernels.gpu.entry_points import ENTRY_POINTS
from polyrail.devices.kernels.gpu.toolchain import ToolkitCompiler
from tests.rows.gpu_compiled.prototypes import declared, in_header


@pytest.mark.parametrize("dtype", ELEMENTS, ids=ops.dtype_name)
@pytest.mark.parametrize("arch", ["gfx906", "gfx90a"])
def test_it_compiles_within_a_dcus_limits(arch, dtype, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HIPCC_COMPILE_FLAGS_APPEND", "-save-temps")
    module = tmp_path / "kernels.bin"
    outcome = ToolkitCompiler(Target("hip", arch, 64)).compile(dtype, module)
    assert outcome.succeeded, outcome.log
    (assembly,) = (path.read_text() for path in tmp_path.glob(f"*{arch}.s"))

    def of_all_kernels(fact):
        return {int(value) for value in re.findall(rf"\.{fact}: +(\d+)", assembly)}

    assert of_all_kernels("wavefront_size") == {64}
    assert of_all_kernels("max_flat_workgroup_size") == {256}
    assert of_all_kernels("private_segment_fixed_size") == {0}  # where spills would go
    image = module.read_bytes()
    assert image.startswith(b"__CLANG_OFFLOAD_BUNDLE__")
    assert all(f"{entry.symbol}.kd".encode() in image for entry in ENTRY_POINTS.values())


def test_the_prototypes_are_the_headers(tmp_path):
    home = Path(shutil.which("hipcc")).resolve().parents[1]
    flags, prototypes = ["-D__HIP_PLATFORM_AMD__", f"-I{home}/include"], HipDriver.prototypes
    assert declared(prototypes) == in_header(prototypes, "hip/hip_runtime_api.h", flags, tmp_path)


def test_the_runtime_is_reached_through_a_library_that_links_to_it(tmp_path, monkeypatch):
    """That library is torch's own in the product. This one holds nothing."""
    link = ["c++", "-shared", "-x", "c++", "/dev/null", "-Wl,--no-as-needed", "-lamdhip64"]
    home = Path(shutil.which("hipcc")).resolve().parents[1]
    search = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    subprocess.run([*link, *search, "-o", library := tmp_path / "libc10_hip.so"], check=True)
    monkeypatch.setattr(HipDriver, "library", str(library))
    HipDriver(0)
