import math

import pytest
import torch

from polyrail.devices.kernels import triton
from polyrail.devices.kernels.gpu.driver import DRIVERS
from tests.rows.gpu_emulated.emulated import CUDA, FIRST_STREAM, HIP, TOOLKIT, Card, built_driver

GUARD_BYTES = 4096

torch.set_num_threads(1)  # more only wait for each other on tensors this small


@pytest.fixture(scope="session", autouse=True)
def toolkit(pytestconfig):
    """The modules stay in pytest's cache, under the product's own key."""
    folder = pytestconfig.cache.mkdir("emulated-kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_HOME", str(TOOLKIT))
        patch.setenv("ROCM_PATH", str(TOOLKIT))
        patch.setenv("POLYRAIL_KERNEL_CACHE", str(folder))
        patch.setattr(torch.version, "cuda", None)  # or a CUDA build of torch would offer NVRTC
        for driver in DRIVERS.values():
            patch.setattr(driver, "library", str(built_driver(folder)))
        patch.setattr(
            torch._C, "_cuda_getCurrentRawStream", lambda card: FIRST_STREAM + card, raising=False
        )
        patch.setattr(triton, "unavailable", lambda: "not for an emulated card")
        yield


@pytest.fixture(params=[CUDA, HIP], ids=lambda target: f"{target.lanes}-lanes")
def card(request):
    return Card(request.param)


@pytest.fixture
def guards(monkeypatch):
    """Outputs and caches start as NaN, between regions that must come out as they went in."""
    regions = []

    def empty(shape, *, dtype, device):
        size = math.prod(shape) * dtype.itemsize
        memory = torch.zeros(size + 2 * GUARD_BYTES, dtype=torch.uint8, device=device)
        before, inside, after = memory.split([GUARD_BYTES, size, GUARD_BYTES])
        # A stray store may well be of a NaN that was read from another guard.
        regions.extend(region.fill_(0xA5) for region in (before, after))
        return inside.fill_(0xFF).view(dtype).view(shape)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch, "full", lambda shape, value, **how: empty(shape, **how).fill_(value))
    yield regions
    assert all((region == 0xA5).all() for region in regions), "A kernel wrote out of bounds."
