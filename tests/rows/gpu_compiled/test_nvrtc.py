"""The kernels under the real NVRTC, found as the product finds it. Nothing is run.

`ci/rows/nvrtc.sh` starts a process for each version of the wheel, as one process holds only one.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch

from polyrail import DeviceError, ops
from polyrail.devices.kernels.gpu import Target, cache, entry_points, library
from polyrail.devices.kernels.gpu.compiler import ELEMENTS
from polyrail.devices.kernels.gpu.nvrtc import Nvrtc
from tests.rows.gpu_compiled import reports

WHEELS, VERSION = os.environ["NVIDIA_WHEELS"], os.environ["TORCH_CUDA_VERSION"]


class Reporting(Nvrtc):
    def flags(self, dtype):
        return [*super().flags(dtype), "--ptxas-options=--verbose"]


@pytest.fixture(autouse=True)
def plain_pip_install(monkeypatch, tmp_path):
    assert not any(map(shutil.which, ("nvcc", "ptxas", "cc", "c++", "gcc", "g++", "clang")))
    assert "CUDA_HOME" not in os.environ
    monkeypatch.syspath_prepend(WHEELS)
    monkeypatch.setattr(torch.version, "cuda", VERSION)
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))


@pytest.mark.parametrize("dtype", ELEMENTS, ids=ops.dtype_name)
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_it_compiles_without_spills(arch, dtype, tmp_path):
    module = tmp_path / "kernels.bin"
    outcome = Reporting(Target("cuda", arch, 32)).compile(dtype, module)
    reports.assert_all_compiled_without_spills(outcome, arch, module)


def test_the_wheel_compiles_the_module_that_the_driver_is_given(monkeypatch):
    loaded = []

    class Driver:
        def __init__(self, card):
            pass

        def load(self, path, symbols):
            loaded.append(path)
            return symbols

    monkeypatch.setitem(library.DRIVERS, "cuda", Driver)
    kernels = library.load(Target("cuda", "sm_89", 32), torch.float16, 0)
    assert isinstance(kernels, library.Library), kernels
    reports.assert_is_a_cubin_of_all_kernels(*loaded)
    mapped = [line for line in Path("/proc/self/maps").read_text().split() if "libnvrtc" in line]
    assert {path.startswith(WHEELS) for path in mapped} == {True}


def test_a_card_that_is_newer_than_nvrtc_gets_the_code_of_its_major_version():
    compiler = Nvrtc(Target("cuda", "sm_99", 32))
    assert compiler.version == VERSION
    assert "--gpu-architecture=sm_90" in compiler.flags(torch.float16)
    with pytest.raises(DeviceError, match=f"NVRTC {VERSION} has no sm_990; install"):
        Nvrtc(Target("cuda", "sm_990", 32))


def test_a_layout_that_differs_from_its_struct_does_not_compile(monkeypatch, tmp_path):
    kernels = entry_points.ENTRY_POINTS
    monkeypatch.setitem(
        kernels, "Sample", kernels["Sample"]._replace(layout=kernels["Merge"].layout)
    )
    with pytest.raises(DeviceError, match=r"NVRTC failed \(.*entry_points.py has other fields"):
        cache.compiled(Nvrtc(Target("cuda", "sm_90", 32)), torch.float16)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".lock", ".log"]
