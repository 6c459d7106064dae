"""Whatever is missing, the user gets one line that says what to install."""

import sys
from unittest import mock

import pytest
import torch

from polyrail import DeviceError
from polyrail.devices import open_device, survey
from polyrail.devices.vendors.ascend import probe
from tests.rows.ascend import wheel
from tests.support import run_python


def refusal():
    with pytest.raises(DeviceError) as error:
        open_device("ascend")
    assert "\n" not in str(error.value)
    assert survey()[0].name == "cpu"
    return str(error.value)


def test_a_card_is_found():
    first = survey()[0]
    assert (first.name, first.detail) == ("ascend", f"4 x Ascend NPU, torch-npu {wheel.VERSION}")
    assert open_device("ascend").collective_backend == "hccl"


def test_without_the_package(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_npu")
    monkeypatch.setattr(torch, "__version__", "2.10.0+cpu")
    assert "pip install 'torch-npu==2.10.*'" in refusal()


def test_the_real_package_without_cann(monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    monkeypatch.setenv("PYTHONPATH", str(wheel.FOLDER))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    found = run_python(
        "from polyrail.devices.vendors.ascend import Ascend; print(Ascend.probe().detail)"
    )
    assert found.splitlines() == [probe.NO_CANN]


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        ("libascendcl.so: cannot open shared object file", "install Huawei's CANN"),
        ("libascend_hal.so: cannot open shared object file", "no Ascend driver: install it"),
        ("libtorch_npu.so: undefined symbol\n[ERROR] PTA", "undefined symbol): install CANN, then"),
    ],
)
def test_a_package_that_does_not_load(monkeypatch, error, cure):
    monkeypatch.setattr(probe, "import_module", mock.Mock(side_effect=ImportError(error)))
    assert cure in refusal()


def test_without_the_driver_or_a_card(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.npu, "device_count", lambda: 0)
    monkeypatch.setattr(probe, "DRIVER_NODE", tmp_path / "davinci_manager")
    assert "no Ascend driver: install it" in refusal()
    probe.DRIVER_NODE.touch()
    assert "no Ascend card is visible" in refusal()
