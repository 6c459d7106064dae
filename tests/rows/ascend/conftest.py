"""Makes the off-host test device an "npu", with torch-npu's ops on it."""

import sys

import pytest
import torch

from polyrail.devices import open_device
from tests import offhost
from tests.rows.ascend import doubles, wheel

WITH_BFLOAT16 = doubles.A2, doubles.A3, doubles.A950

runtime = offhost.install("npu")
runtime.NPUGraph = runtime.Graph
runtime.get_soc_version = lambda: doubles.A2
runtime.is_bf16_supported = lambda: runtime.get_soc_version() in WITH_BFLOAT16
runtime.set_compile_mode = lambda jit_compile: None
library, meta_kernels = wheel.load_ops()
doubles.register(library, runtime)
torch.set_num_threads(1)  # on tensors this small, threads only wait for each other


@pytest.fixture(autouse=True)
def torch_npu(monkeypatch):
    dispatch = offhost.OffHost.__torch_dispatch__

    def with_tanh_gelu(cls, op, types, args=(), kwargs=None):
        """As on an NPU, whatever `approximate` says."""
        is_gelu = op is torch.ops.aten.gelu.default
        return dispatch(op, types, args, {"approximate": "tanh"} if is_gelu else kwargs)

    monkeypatch.setattr(offhost.OffHost, "__torch_dispatch__", classmethod(with_tanh_gelu))
    monkeypatch.setitem(sys.modules, "torch_npu", wheel.stand_in(runtime))
    monkeypatch.delenv("TASK_QUEUE_ENABLE", raising=False)
    doubles.calls.clear()


@pytest.fixture
def ascend(monkeypatch):
    """Opens the device on a chip, which stays for the rest of the test."""

    def on(chip=doubles.A2):
        monkeypatch.setattr(runtime, "get_soc_version", lambda: chip)
        return open_device("ascend")

    return on
