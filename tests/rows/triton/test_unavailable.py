"""Without a Triton that works, every op falls back and says what to install."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from triton.runtime import driver

from polyrail import ops
from polyrail.devices.kernels import triton

OPS = [
    ops.Attention(heads=2, kv_heads=2, head_dim=64, scale=1, block_size=16),
    ops.Norm(kind="rms", width=64, eps=1e-6),
    ops.Rope(head_dim=64, rotary_dim=64),
    ops.Activation(kind="silu"),
    ops.Sample(),
]


@pytest.fixture(autouse=True)
def asked_afresh():
    triton.unavailable.cache_clear()
    yield
    triton.unavailable.cache_clear()


def refusal(device=None):
    """The one line that all the ops give."""
    registry = ops.OpRegistry(triton.kernels(), torch.float16, torch.float16, device)
    assert {registry.bind(op).provider for op in OPS} == {"reference"}
    ((line,),) = {binding.refusals for binding in registry.bindings}
    assert "\n" not in line
    assert "install the build of triton" in line
    return line.removeprefix("triton: ")


def test_listing_the_kernels_does_not_import_triton():
    program = "from polyrail.devices.kernels.triton import kernels; kernels(); import sys"
    subprocess.run(
        [sys.executable, "-c", f"{program}; assert 'triton' not in sys.modules"], check=True
    )


def test_no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert refusal() == triton.unavailable()
    assert "not installed" in triton.unavailable()


def test_no_backend():
    """This row has torch's CPU build, so the real Triton finds no driver."""
    assert refusal() == triton.unavailable()
    assert "0 active drivers" in triton.unavailable()


def test_a_backend_that_cannot_launch_on_the_device(monkeypatch):
    def no_context():
        raise RuntimeError("no context\nand a long story")

    other_card = SimpleNamespace(get_current_target=lambda: None, get_current_device=no_context)
    monkeypatch.setattr(type(driver), "active", other_card)
    assert triton.unavailable() is None
    line = refusal(SimpleNamespace(torch_device=torch.device("cpu")))
    assert all(part in line for part in ("(no context)", "a C compiler", "python3-dev"))
