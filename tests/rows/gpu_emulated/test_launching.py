"""Launching through the driver: threads, cards, streams and errors."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_void_p

import pytest
import torch

from polyrail import DeviceError, ops
from polyrail.devices.kernels.gpu import entry_points, library
from polyrail.devices.kernels.gpu.driver import DRIVERS
from polyrail.devices.kernels.gpu.entry_points import Matrix
from polyrail.devices.kernels.gpu.rowwise import FUNCTIONS
from tests.rows.gpu_emulated.emulated import driver_api


class ThreadState:
    """The calling thread's current card, as torch would read it and set it."""

    def __init__(self, toolchain):
        self.api, self.is_cuda = driver_api(), toolchain == "cuda"

    def current(self):
        value = c_void_p() if self.is_cuda else c_int()
        (self.api.cuCtxGetCurrent if self.is_cuda else self.api.hipGetDevice)(byref(value))
        return value.value

    def choose(self, card):
        if not self.is_cuda:
            assert self.api.hipSetDevice(card) == 0
            return
        device, context = c_int(), c_void_p()
        self.api.cuInit(0)
        assert self.api.cuDeviceGet(byref(device), card) == 0
        assert self.api.cuDevicePrimaryCtxRetain(byref(context), device) == 0
        assert self.api.cuCtxSetCurrent(context) == 0


def relu(kernels):
    x, out = torch.tensor([-1.0, 2.0]), torch.full((2,), torch.nan)
    inputs, outputs = (Matrix(tensor.data_ptr(), 2, 1, 2) for tensor in (x, out))
    kernels.launch("Activation<1>", (1, 1), *inputs, *outputs, FUNCTIONS.index("relu"))
    return out.tolist()


@pytest.mark.parametrize("chosen", [None, 0, 1])
def test_any_thread_loads_and_launches_on_any_card_and_keeps_its_own(card, chosen):
    def work():
        state = ThreadState(card.target.toolchain)
        if chosen is not None:
            state.choose(chosen)
        before = state.current()
        for index in (1, 0):
            assert relu(library.load.__wrapped__(card.target, torch.float32, index)) == [0, 2]
            assert state.current() == before

    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(work).result()


def test_an_op_launches_on_its_devices_card(card, monkeypatch):
    asked, stream_of = [], torch._C._cuda_getCurrentRawStream
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda index: asked.append(index) or stream_of(index)
    )
    card.torch_device = torch.device("cpu", 1)
    op = card.registry(torch.float32).bind(ops.Activation(kind="relu"))
    assert relu(op) == [0, 2]
    assert asked == [1]


def test_a_failed_launch_is_an_error_that_leaves_nothing_behind(card, monkeypatch):
    kernels, state = library.load(card.target, torch.float32, 1), ThreadState(card.target.toolchain)
    before = state.current()
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
    with pytest.raises(DeviceError, match=r"Activation<1> did not launch \(not the current stream"):
        relu(kernels)
    assert state.current() == before
    assert state.api.hipGetLastError() == 0


def test_a_module_without_a_kernel_is_refused_at_load(card, monkeypatch):
    driver = DRIVERS[card.target.toolchain](0)
    path = library.compiled(library.ToolkitCompiler(card.target), torch.float32)
    absent = entry_points.ENTRY_POINTS["Merge"]._replace(symbol="polyrail_absent")
    monkeypatch.setitem(entry_points.ENTRY_POINTS, "Merge", absent)
    with pytest.raises(DeviceError, match="named symbol not found"):
        library.Library(driver, path)
