import sys

import pytest
import torch

from polyrail.devices import open_device
from polyrail.devices.cpu.native import BUILD_VARIABLE, runnable_builds
from tests.devices.machine import Machine


@pytest.fixture(scope="module", params=runnable_builds())
def devices(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(BUILD_VARIABLE, request.param)
        opened = [open_device("cpu", threads) for threads in (3, 1)]
    yield opened
    for device in reversed(opened):
        device.close()


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = Machine(monkeypatch, tmp_path)
    yield machine
    for name in machine.modules:
        sys.modules.pop(name, None)
